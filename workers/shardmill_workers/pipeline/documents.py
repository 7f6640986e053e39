"""The small, versioned JSON files of a work area. Each appears whole or not at all."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardmill_workers import storage
from shardmill_workers.concurrency import uninterrupted, with_grace
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import GIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.guard import Confirm
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.scope import require_allowed

VERSION = 2
Document = dict[str, Any]

_IF_NEWER = "finish that job with it, or remove the hidden folder that holds this file"
_FORMAT = VersionedJson(None, VERSION, most_bytes=16 * GIB, if_newer=_IF_NEWER)
_GRACE_SECONDS = 3.0


def replace_file(
    path: str,
    data: bytes,
    temporary: str,
    *,
    durable: bool,
    is_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Makes no folder, so a job whose work area was taken away cannot bring it back.

    `is_wanted` is asked at the last moment.
    """
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(temporary, flags, 0o666), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if is_wanted():
            os.rename(temporary, path)
        else:
            os.unlink(temporary)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def encode(document: Document) -> bytes:
    return _FORMAT.dump(document, indent=None)


async def write(location: str, document: Document, confirm: Confirm | None = None) -> bool:
    """With `confirm`, a local file is synced, and an object is written on a condition.

    Returns whether the store lacks conditions.
    """
    data = encode(document)
    if locations.is_url(location):
        # A request that is dropped may still arrive, after the work area has been removed.
        return await with_grace(
            storage.blob_store(location).put(location, [data], confirm), _GRACE_SECONDS
        )
    require_allowed(location)
    with explained("write", location):
        await uninterrupted(
            asyncio.to_thread(
                replace_file, location, data, f"{location}.tmp", durable=bool(confirm)
            )
        )
    return False


async def read(file: storage.FileInfo | None) -> Document | None:
    """Return None for a file that is gone, or that a power cut has left unreadable."""
    if file is None:
        return None
    try:
        return await _FORMAT.read(file)
    except DamagedFileError:
        return None
    except StorageError:
        if (now := await storage.stat(file.location)) == file:
            raise
        return await read(now)
