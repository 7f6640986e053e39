"""Reads many small, scattered pieces of files at once, from disk or from a blob store."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.loader._cache import BlockCache
from shardmill.loader._shuffle import Numbers
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import GIB
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.os_errors import explained

Rows = NDArray[np.uint8]

# A mapping is the fastest way to a piece, but takes a descriptor, and page tables that grow to
# 2 MB for each GiB. Files beyond these limits are read with a system call for each piece.
_MOST_MAPPED_BYTES = 16 * GIB
_MOST_MAPPED_FILES = 128


class OpenFiles:
    """Knows files by their numbers. A pickled copy opens them again."""

    def __init__(self, cache: BlockCache) -> None:
        self.cache = cache
        self._files: list[FileInfo] = []
        self._remote: set[int] = set()
        self._maps: dict[int, mmap.mmap] = {}
        self._mappable_bytes = _MOST_MAPPED_BYTES

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}, "_mappable_bytes": _MOST_MAPPED_BYTES}

    def add(self, files: Sequence[FileInfo]) -> Numbers:
        for file in files:
            if locations.is_url(file.location):
                self.cache.add(file)
                self._remote.add(len(self._files))
            self._files.append(file)
        return np.arange(len(self._files) - len(files), len(self._files))

    def close(self) -> None:
        self._maps.clear()
        self.cache.close()

    def read(self, numbers: Numbers, offsets: Numbers, length: int) -> Rows:
        """`length` bytes from each offset, which the caller knows to lie within its file."""
        groups = list(_groups(numbers))
        if len(groups) == 1 and groups[0][0] not in self._remote:
            return self._read_local(groups[0][0], offsets, length)
        rows = np.empty((len(offsets), length), np.uint8)
        wanted = []
        for number, chosen in groups:
            if number in self._remote:
                file = self._files[number]
                wanted += [(file, int(offsets[at]), rows[at].data) for at in chosen]
            else:
                rows[chosen] = self._read_local(number, offsets[chosen], length)
        self.cache.fill(wanted)
        return rows

    def read_numbers(self, numbers: Numbers | int, offsets: Numbers, dtype: str) -> Numbers:
        width = np.dtype(dtype).itemsize
        if np.ndim(numbers) == 0 and len(offsets) and numbers not in self._remote:
            rows = self._read_local(int(numbers), offsets, width)
        else:
            rows = self.read(np.broadcast_to(numbers, len(offsets)), offsets, width)
        return rows.view(dtype).reshape(-1).astype(np.int64, copy=False)

    def _read_local(self, number: int, offsets: Numbers, length: int) -> Rows:
        file = self._files[number]
        with explained("read", file.location):
            # Before, since touching a mapping beyond the end of a cut file kills the process.
            _require_unchanged(file)
            if mapped := self._maps.get(number) or self._map(number):
                pieces = np.ndarray(file.size - length + 1, f"V{length}", mapped, strides=(1,))
                rows = pieces[offsets].view(np.uint8).reshape(-1, length)
            else:
                rows = _read_each(file, offsets, length)
            _require_unchanged(file)
        return rows

    def _map(self, number: int) -> mmap.mmap | None:
        file = self._files[number]
        if file.size <= self._mappable_bytes and len(self._maps) < _MOST_MAPPED_FILES:
            # Some file systems cannot map, and `ulimit -v` may forbid it.
            with open(file.location, "rb") as opened, suppress(OSError):
                self._maps[number] = mmap.mmap(opened.fileno(), file.size, prot=mmap.PROT_READ)
                self._mappable_bytes -= file.size
        return self._maps.get(number)


def _groups(numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each distinct number, and where it occurs."""
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(order)] if len(order) else []):
        yield int(ordered[start]), order[start:stop]


def _read_each(file: FileInfo, offsets: Numbers, length: int) -> Rows:
    rows = np.empty((len(offsets), length), np.uint8)
    with open(file.location, "rb", buffering=0) as opened:
        descriptor, flat = opened.fileno(), rows.reshape(-1).data
        for start, offset in zip(range(0, rows.size, length), offsets.tolist(), strict=True):
            row = flat[start : start + length]
            done = os.preadv(descriptor, [row], offset)
            while done < length:
                if not (more := os.preadv(descriptor, [row[done:]], offset + done)):
                    raise _changed(file)
                done += more
    return rows


def _require_unchanged(file: FileInfo) -> None:
    status = os.stat(file.location)
    if (status.st_size, status.st_mtime) != (file.size, file.modified):
        raise _changed(file)


def _changed(file: FileInfo) -> StorageError:
    return StorageError(f"{file.location} changed while the loader was reading it")


def first_at_least(
    look_up: Callable[[Numbers, Numbers], Numbers], targets: Numbers, lengths: Numbers
) -> Numbers:
    """Bisect several rising lists at once. `look_up` gets their numbers, and a place in each."""
    low, high = np.zeros_like(lengths), lengths.copy()
    while len(searching := np.flatnonzero(low < high)):
        middle = (low[searching] + high[searching]) // 2
        below = look_up(searching, middle) < targets[searching]
        low[searching[below]] = middle[below] + 1
        high[searching[~below]] = middle[~below]
    return low
