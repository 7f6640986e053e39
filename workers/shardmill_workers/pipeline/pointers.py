"""Pointers such as `latest`: small files beside an output, written once it is whole."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import documents
from shardmill_workers.pipeline.renames import sync
from shardmill_workers.storage import locations
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.scope import require_allowed


def _temporary(path: str, stage: str) -> str:
    """Named after the stage, so that a later attempt can find one that a crash has left."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{locations.name(stage)}")


def _replace(path: str, data: bytes, stage: str) -> None:
    require_allowed(folder := os.path.dirname(path))
    with explained("write", path):
        documents.replace_file(path, data, _temporary(path, stage), durable=True)
        sync(folder)


async def remove_temporaries(pointers: Sequence[Sequence[str]], stage: str) -> None:
    paths = [_temporary(path, stage) for path, _ in pointers if not locations.is_url(path)]
    with suppress(StorageError):  # where none can be removed, none was made
        await storage.delete(paths)


async def _points_elsewhere(location: str, data: bytes) -> bool:
    with suppress(StorageError):
        if file := await storage.stat(location):
            held = await storage.read(file, 0, min(file.size, 4096))
            return bytes(held).strip() != data.strip()
    return False


async def require_writable(pointers: Sequence[Sequence[str]]) -> None:
    """Refuse before the work, rather than after it, what `write_pointers` would fail on."""
    for location, text in pointers:
        if locations.is_url(location) or not await _points_elsewhere(location, os.fsencode(text)):
            continue
        if not await asyncio.to_thread(os.access, os.path.dirname(location), os.W_OK):
            raise StorageError(
                f"cannot update {location}, which names another output: "
                "its folder is not writable; choose another destination"
            )


async def write_pointers(
    pointers: Sequence[Sequence[str]], stage: str, warn: Callable[[str], None]
) -> None:
    """A pointer that cannot be made is a warning; one left naming another output is an error."""
    for location, text in pointers:
        data = os.fsencode(text)
        try:
            if locations.is_url(location):
                await storage.blob_store(location).put(location, [data])
            else:
                await asyncio.to_thread(_replace, location, data, stage)
        except StorageError as error:
            advice = f"the output is whole, but {location} must be given the text {text!r}"
            if await _points_elsewhere(location, data):
                raise StorageError(f"{error}; {advice}") from error
            warn(f"{error}; {advice}")
