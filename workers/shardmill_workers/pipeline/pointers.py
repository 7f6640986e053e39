"""Pointers such as `latest`: small files beside an output, written once it is whole."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import documents
from shardmill_workers.pipeline.plan import Pointer
from shardmill_workers.pipeline.renames import sync
from shardmill_workers.storage import locations
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.scope import require_allowed

_MOST_BYTES = 4096


def _temporary(path: str, stage: str) -> str:
    """Named after the stage, so that a later attempt can find one that a crash has left."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{locations.name(stage)}")


def _as_text(data: bytes) -> str:
    return data.decode(errors="replace").strip()


async def text_of(location: str) -> str:
    """What a pointer's `expected` is compared with."""
    file = await storage.stat(location)
    return _as_text(bytes(await storage.read(file, 0, min(file.size, _MOST_BYTES)))) if file else ""


def _replace_file(pointer: Pointer, stage: str) -> None:
    def is_unchanged() -> bool:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return _as_text(file.read(_MOST_BYTES)) == pointer.expected
        return True

    require_allowed(folder := os.path.dirname(path := pointer.location))
    with explained("write", path):
        documents.replace_file(
            path,
            os.fsencode(pointer.text),
            _temporary(path, stage),
            durable=True,
            is_wanted=lambda: pointer.expected is None or is_unchanged(),
        )
        sync(folder)


async def _write(pointer: Pointer, stage: str) -> bool:
    """False if it was left alone."""
    location, text, expected = pointer
    if not locations.is_url(location):
        await asyncio.to_thread(_replace_file, pointer, stage)
    elif expected is None or await text_of(location) in ("", expected):
        await storage.blob_store(location).put(location, [os.fsencode(text)])
        return True  # without two more requests to read it back
    return expected is None or not await _points_elsewhere(pointer)


async def remove_temporaries(pointers: Sequence[Pointer], stage: str) -> None:
    paths = [_temporary(path, stage) for path, *_ in pointers if not locations.is_url(path)]
    with suppress(StorageError):  # where none can be removed, none was made
        await storage.delete(paths)


async def _points_elsewhere(pointer: Pointer) -> bool:
    with suppress(StorageError):
        return await text_of(pointer.location) not in ("", _as_text(os.fsencode(pointer.text)))
    return False


async def require_writable(pointers: Sequence[Pointer]) -> None:
    """Refuse before the work, rather than after it, what `write_pointers` would fail on."""
    for pointer in pointers:
        if locations.is_url(pointer.location) or not await _points_elsewhere(pointer):
            continue
        if not await asyncio.to_thread(os.access, os.path.dirname(pointer.location), os.W_OK):
            raise StorageError(
                f"cannot update {pointer.location}, which names another output: "
                "its folder is not writable; choose another destination"
            )


async def write_pointers(
    pointers: Sequence[Pointer], stage: str, warn: Callable[[str], None]
) -> None:
    """A pointer that cannot be made is a warning; one left naming another output is an error."""
    for pointer in pointers:
        location, text, _ = pointer
        try:
            if not await _write(pointer, stage):
                warn(f"{location} changed while the job ran, so it was left alone")
        except StorageError as error:
            advice = f"the output is whole, but {location} must be given the text {text!r}"
            if await _points_elsewhere(pointer):
                raise StorageError(f"{error}; {advice}") from error
            warn(f"{error}; {advice}")
