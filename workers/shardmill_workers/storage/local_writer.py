"""Writes a local file, starting its write-back early so that the final fsync is short."""

import ctypes
import os
import threading
from collections.abc import Sequence

from aiofiles.base import wrap as in_thread

from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import disks
from shardmill_workers.storage.base import Buffer, Writer
from shardmill_workers.storage.group_commit import in_two_rounds
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.scope import count_traffic

_HELD_BYTES = 128 * KIB
"""Less than this is not worth a hop to a thread."""
_WRITE_BACK_BYTES = 2048 * KIB
_LEAST_DIRECT_BYTES = 512 * KIB
"""A direct write waits for the disk, so it must be large."""
_MOST_BUFFERS = 1024  # IOV_MAX
_SYNC_FILE_RANGE_WRITE = 2

_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def _split(buffers: Sequence[Buffer], size: int) -> tuple[list[Buffer], list[Buffer]]:
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            view = memoryview(buffer)
            return [*buffers[:index], view[:size]], [view[size:], *buffers[index + 1 :]]
        size -= len(buffer)
    return list(buffers), []


def _create(path: str) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)


def reserve_file(path: str, size: int) -> None:
    with explained("write", path), open(_create(path), "wb") as file:
        file.truncate(size)


class LocalWriter(Writer):
    """Never truncates on opening: a repeated task writes the same bytes over the old ones."""

    def __init__(self, path: str, offset: int, *, whole: bool) -> None:
        self._path = path
        self._whole = whole
        self._position = self._written_back = offset
        self._held = b""
        self._descriptor: int | None = None
        self._closed = self._bypasses_cache = False
        # A cancelled call goes on in its thread; closing must wait for it.
        self._lock = threading.Lock()

    def bypass_cache(self) -> None:
        self._bypasses_cache = True

    async def write(self, *buffers: Buffer) -> None:
        size = sum(map(len, buffers))
        count_traffic(bytes_written=size)
        buffers, self._held = (self._held, *buffers), b""
        size += len(buffers[0])
        if size < _HELD_BYTES:
            self._held = b"".join(buffers)  # a copy, since a view would keep its whole block
        elif self._bypasses_cache and size >= _LEAST_DIRECT_BYTES:
            now, later = _split(buffers, size - (self._position + size) % disks.ALIGNMENT)
            self._held = b"".join(later)
            await in_thread(self._write_past_cache)(now)
        else:
            await in_thread(self._write)(buffers, _WRITE_BACK_BYTES)

    async def finish(self) -> None:
        await in_two_rounds(lambda: self._write([self._held], 1), self._sync)

    async def finish_unsynced(self) -> None:
        await in_two_rounds(
            lambda: self._write([self._held], _WRITE_BACK_BYTES), lambda: self._sync(to_disk=False)
        )

    async def abort(self) -> None:
        if not self._closed:
            await in_thread(self._abort)()

    def _open(self, buffers: Sequence[Buffer] = ()) -> int:
        """A part never makes or extends its file, which would leave zeros for the other parts."""
        if self._closed:
            raise ValueError(f"{self._path} is closed")
        if self._descriptor is None:
            self._descriptor = (
                _create(self._path) if self._whole else os.open(self._path, os.O_WRONLY)
            )
        least = self._position + (0 if self._whole else sum(map(len, buffers)))
        if least and os.fstat(self._descriptor).st_size < least:
            raise StorageError(f"{self._path} was cut short while the job ran; run it again")
        return self._descriptor

    def _write(self, buffers: Sequence[Buffer], write_back_bytes: int) -> None:
        with self._lock, explained("write", self._path):
            descriptor = self._open(buffers)
            for first in range(0, len(buffers), _MOST_BUFFERS):
                self._write_all(descriptor, buffers[first : first + _MOST_BUFFERS])
            dirty = self._position - self._written_back
            if dirty >= write_back_bytes:
                # Only a hint: where it fails, fsync still does the work.
                _sync_file_range(descriptor, self._written_back, dirty, _SYNC_FILE_RANGE_WRITE)
                self._written_back = self._position

    def _write_past_cache(self, buffers: Sequence[Buffer]) -> None:
        """They end on a boundary. What the disk does not take directly goes through the cache."""
        head, body = _split(buffers, -self._position % disks.ALIGNMENT)
        self._write(head, _WRITE_BACK_BYTES)
        with self._lock, explained("write", self._path):
            descriptor = self._open(body)
            if disks.is_disk(descriptor) and (
                done := disks.write_direct(descriptor, body, self._position)
            ):
                self._written_back = self._position = self._position + done
                body = _split(body, done)[1]
            else:
                self._bypasses_cache = False
        self._write(body, _WRITE_BACK_BYTES)

    def _write_all(self, descriptor: int, buffers: Sequence[Buffer]) -> None:
        start, total = self._position, sum(map(len, buffers))
        done = os.pwritev(descriptor, buffers, start) if total else 0
        if done < total:
            joined = memoryview(b"".join(buffers))
            while done < total:
                done += os.pwrite(descriptor, joined[done:], start + done)
        self._position += total

    def _sync(self, *, to_disk: bool = True) -> None:
        with self._lock, explained("write", self._path):
            descriptor = self._open()
            if self._whole and os.fstat(descriptor).st_size > self._position:
                os.ftruncate(descriptor, self._position)
            if to_disk:
                os.fsync(descriptor)
            self._close()

    def _abort(self) -> None:
        with self._lock, explained("write", self._path):
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor, self._closed = self._descriptor, None, True
        self._held = b""
        if descriptor is not None:
            os.close(descriptor)
