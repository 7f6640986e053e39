"""A bounded cache on local disk for blocks of a blob store's files."""

import hashlib
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from zlib_ng import zlib_ng

from shardmill._blocking import run_blocking
from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import FileInfo
from shardmill_workers.storage.os_errors import explained

Wanted = tuple[FileInfo, int, memoryview]
"""A file, an offset in it, and the buffer to fill from there."""

_FILE_NAME = "shardmill-blocks-v1"
_SLOT_BYTES = 64 * KIB
_LABEL_BYTES = 16
_BLOCK_BYTES = _SLOT_BYTES - _LABEL_BYTES
_ENTRY_BYTES = 8
_BLOCKS_IN_MEMORY = 512
_READS_AT_ONCE = 32

_log = logging.getLogger("shardmill.loader")


class BlockCache:
    """One file of equal slots, in which every block has a fixed place.

    A slot's label is a hash of the block's name and checksum. So processes share the file
    without locks: a torn, stale or damaged slot is only a miss.

    A shuffle wants all blocks equally often, so that evicting gains nothing. Tokens that have
    no slot to themselves are fetched alone. Only an index's entries, which bisection asks for
    again and again, displace other blocks.
    """

    def __init__(self, folder: str | None, size: int) -> None:
        self.descriptor: int | None = None
        self._folder, self._slots = folder, size // _SLOT_BYTES
        self._first_blocks: dict[str, int] = {}
        self._blocks = self._first_slot = 0
        self._recent: dict[tuple[FileInfo, int], memoryview] = {}
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        """A worker inherits the descriptor under the same number."""
        return {**vars(self), "_recent": {}}

    def add(self, file: FileInfo) -> None:
        if self.descriptor is None:
            self.descriptor = self._open()
            # So that two small datasets seldom want the same slots of a shared folder.
            self._first_slot = zlib_ng.crc32(file.location.encode())
        if file.location not in self._first_blocks:
            self._first_blocks[file.location] = self._blocks
            self._blocks += -(-file.size // _BLOCK_BYTES)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def fill(self, wanted: Sequence[Wanted]) -> None:
        by_block: dict[tuple[FileInfo, int], list[tuple[int, memoryview]]] = defaultdict(list)
        alone = []
        for file, offset, buffer in wanted:
            last = self._first_blocks[file.location] + (offset + len(buffer) - 1) // _BLOCK_BYTES
            if last >= self._slots and len(buffer) > _ENTRY_BYTES:
                alone.append((file, offset, buffer))
                continue
            while buffer:
                block, start = divmod(offset, _BLOCK_BYTES)
                part, buffer = buffer[: _BLOCK_BYTES - start], buffer[_BLOCK_BYTES - start :]
                by_block[file, block].append((start, part))
                offset += len(part)
        missing = []
        for key, parts in by_block.items():
            if data := self._recent.get(key) or self._load(*key):
                self._hand_out(key, data, parts)
            else:
                missing.append(key)

        async def fetch(job: Wanted | tuple[FileInfo, int]) -> None:
            if len(job) == 3:
                job[2][:] = await storage.read(job[0], job[1], len(job[2]))
                return
            data = await storage.read(job[0], job[1] * _BLOCK_BYTES, _block_length(*job))
            self._store(*job, data)
            self._hand_out(job, data, by_block[job])

        jobs: list[Wanted | tuple[FileInfo, int]] = [*alone, *missing]
        if jobs:
            run_blocking(map_bounded(fetch, jobs, _READS_AT_ONCE))

    def _hand_out(
        self, key: tuple[FileInfo, int], data: memoryview, parts: list[tuple[int, memoryview]]
    ) -> None:
        for start, part in parts:
            part[:] = data[start : start + len(part)]
        if len(parts[0][1]) <= _ENTRY_BYTES:
            self._recent.pop(key, None)
            self._recent[key] = data
            if len(self._recent) > _BLOCKS_IN_MEMORY:
                del self._recent[next(iter(self._recent))]

    def _open(self) -> int:
        with explained("write the cache in", self._folder or tempfile.gettempdir()):
            if self._folder is None:
                # Without a name, so that it goes with the process, however that ends.
                with tempfile.TemporaryFile() as file:
                    return os.dup(file.fileno())
            os.makedirs(self._folder, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            descriptor = os.open(os.path.join(self._folder, _FILE_NAME), flags, 0o600)
            if os.fstat(descriptor).st_size > self._slots * _SLOT_BYTES:
                os.ftruncate(descriptor, self._slots * _SLOT_BYTES)
            return descriptor

    def _slot_offset(self, file: FileInfo, block: int) -> int:
        number = self._first_slot + self._first_blocks[file.location] + block
        return number % self._slots * _SLOT_BYTES

    def _load(self, file: FileInfo, block: int) -> memoryview | None:
        if not self._slots or self.descriptor is None:
            return None
        length = _LABEL_BYTES + _block_length(file, block)
        with explained("read the cache of", file.location):
            slot = memoryview(os.pread(self.descriptor, length, self._slot_offset(file, block)))
        data = slot[_LABEL_BYTES:]
        return data if slot[:_LABEL_BYTES] == _label(file, block, data) else None

    def _store(self, file: FileInfo, block: int, data: memoryview) -> None:
        if not self._slots or self.descriptor is None:
            return
        try:
            slot = [memoryview(_label(file, block, data)), data]
            os.pwritev(self.descriptor, slot, self._slot_offset(file, block))
        except OSError as error:
            if not self._has_warned:
                _log.warning("Cannot write the cache (%s); reading from the store instead", error)
            self._has_warned = True


def _block_length(file: FileInfo, block: int) -> int:
    return min(_BLOCK_BYTES, file.size - block * _BLOCK_BYTES)


def _label(file: FileInfo, block: int, data: memoryview) -> bytes:
    name = (file.location, file.version, file.size, block, len(data), zlib_ng.crc32(data))
    return hashlib.blake2b(repr(name).encode(), digest_size=_LABEL_BYTES).digest()
