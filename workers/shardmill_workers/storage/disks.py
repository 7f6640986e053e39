"""What a local disk allows beyond other file systems: writing past the cache, and one sync for all.

Both are used on ext4 and XFS alone. On network and FUSE mounts the first is slow, and the second
may not reach the server.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage.base import Buffer

ALIGNMENT = 64 * KIB
"""No page or block is larger, so a direct write never shares one with a cached write."""

_EXT4, _XFS = 0xEF53, 0x58465342
_FIRST_KERNEL_THAT_REPORTS_ERRORS = (5, 17)
_BUFFER_BYTES = 6 * MIB

_libc = ctypes.CDLL(None, use_errno=True)
_idle_buffers: list[memoryview] = []


def is_disk(descriptor: int) -> bool:
    status = (ctypes.c_long * 32)()  # a `struct statfs`, which starts with the type
    return _libc.fstatfs(descriptor, status) == 0 and status[0] in (_EXT4, _XFS)


def _aligned_buffer() -> memoryview:
    with suppress(IndexError):
        return _idle_buffers.pop()
    memory = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # scattered pages would cut each write into many requests
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def write_direct(descriptor: int, buffers: Sequence[Buffer], offset: int) -> int:
    """Write an aligned stretch, and return how much was taken: the disk may refuse, or stop."""
    aligned, done, filled = _aligned_buffer(), 0, 0
    remaining = sum(map(len, buffers))
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        for buffer in buffers:
            view = memoryview(buffer)
            while view:
                count = min(len(view), len(aligned) - filled)
                aligned[filled : filled + count], view = view[:count].cast("B"), view[count:]
                filled, remaining = filled + count, remaining - count
                if filled == len(aligned) or not remaining:
                    done += (taken := os.pwrite(descriptor, aligned[:filled], offset + done))
                    if taken < filled:
                        return done
                    filled = 0
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        _idle_buffers.append(aligned)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return done


def _unwritten_bytes() -> int:
    with open("/proc/meminfo") as file:
        return sum(map(int, re.findall(r"^(?:Dirty|Writeback): +(\d+)", file.read(), re.M))) * KIB


def _syncfs(descriptor: int) -> None:
    if _libc.syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


class Disk:
    """Syncs a whole file system. A failed write since this was opened fails every later sync."""

    def __init__(self, folder: str) -> None:
        self._descriptor = os.open(folder, os.O_RDONLY)
        # Not closed by its owner, who may be cancelled while a thread still syncs.
        weakref.finalize(self, os.close, self._descriptor)
        self._lock = threading.Lock()
        self._error: int | None = None

    @classmethod
    def if_quiet(cls, folder: str, most_unwritten_bytes: int) -> "Disk | None":
        """None where a sync is not to be trusted, or would wait long for other programs' data."""
        kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        with suppress(OSError):
            disk = cls(folder)
            is_sound = kernel >= _FIRST_KERNEL_THAT_REPORTS_ERRORS and is_disk(disk._descriptor)
            if is_sound and _unwritten_bytes() <= most_unwritten_bytes:
                disk.sync()  # an old error that nobody was told of would otherwise fail the job
                return disk
        return None

    def sync(self) -> None:
        with self._lock:
            if self._error is None:
                try:
                    return _syncfs(self._descriptor)
                except OSError as error:  # the kernel tells of it only once
                    self._error = error.errno or errno.EIO
            raise OSError(self._error, os.strerror(self._error))
