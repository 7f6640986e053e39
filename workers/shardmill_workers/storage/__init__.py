"""One async interface over local files, blob stores and the hub; see `Store` for the contract.

Locations must be normalized (`locations.normalize`). Every call honours the daemon's roots.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from shardmill_workers.storage import locations
from shardmill_workers.storage.base import (
    Buffer,
    ByteRange,
    FileInfo,
    Listing,
    Store,
    Traits,
    Writer,
)
from shardmill_workers.storage.guard import guarded, permit
from shardmill_workers.storage.local import LocalStore
from shardmill_workers.storage.local_writer import reserve_file
from shardmill_workers.storage.scope import require_allowed, spans_machines

if TYPE_CHECKING:
    from shardmill_workers.storage.blob import BlobStore

__all__ = ["Buffer", "ByteRange", "FileInfo", "Listing", "Traits", "Writer"]

_LOCAL = LocalStore()


@cache
def _blob_store(scheme: str, bucket: str) -> "BlobStore":
    from shardmill_workers.storage.blob import BlobStore

    return BlobStore(scheme, bucket)


@cache
def _hub_store() -> Store:
    from shardmill_workers.storage.hub import HubStore

    return HubStore()


def forget_stores() -> None:
    """Make the next call read credentials and endpoints from the environment again."""
    _blob_store.cache_clear()
    _hub_store.cache_clear()


def blob_store(url: str) -> "BlobStore":
    """The store itself, for what only a commit needs."""
    require_allowed(url)
    locations.require_writable(url)
    return _blob_store(*locations.split_url(url)[:2])


def _store(location: str) -> Store:
    if not locations.is_url(location):
        return _LOCAL
    scheme, bucket, _ = locations.split_url(location)
    return _hub_store() if scheme == "hf" else _blob_store(scheme, bucket)


def _allowed_store(location: str) -> Store:
    require_allowed(location)
    return _store(location)


def traits(location: str) -> Traits:
    """No file has writers on two machines: NFS clients round writes up to whole pages."""
    own = _store(location).traits
    return replace(own, writes_at_offsets=False) if spans_machines() else own


async def stat(location: str) -> FileInfo | None:
    return await _allowed_store(location).stat(location)


async def list_folder(location: str) -> Listing:
    return await _allowed_store(location).list_folder(location)


async def walk(location: str) -> list[FileInfo]:
    return await _allowed_store(location).walk(location)


async def read_ranges(ranges: Sequence[ByteRange]) -> list[memoryview]:
    """Read several ranges at once. Their files must all be in one store."""
    if not ranges:
        return []
    for location in {part.file.location for part in ranges}:
        require_allowed(location)
    return await _store(ranges[0].file.location).read_ranges(ranges)


async def read(file: FileInfo, offset: int = 0, length: int | None = None) -> memoryview:
    wanted = file.size - offset if length is None else length
    return (await read_ranges([ByteRange(file, offset, wanted)]))[0]


def create(location: str, size: int | None = None) -> Writer:
    return guarded(_allowed_store(location).create(location, size), location, 0)


async def reserve(location: str, size: int) -> None:
    """Make a local file of its final size, for `write_at`. What it already holds stays."""
    require_allowed(location)
    await permit(location)
    await asyncio.to_thread(reserve_file, location, size)


def write_at(location: str, offset: int) -> Writer:
    return guarded(_allowed_store(location).write_at(location, offset), location, offset)


async def write_file(location: str, data: Buffer) -> None:
    async with create(location, len(data)) as writer:
        await writer.write(data)


async def delete(files: Sequence[str]) -> None:
    """Remove files, which must all be in one store."""
    for location in files:
        require_allowed(location)
    if files:
        await _store(files[0]).delete(files)
