"""Writes the documents of a file that is slow to read into spools, which all workers can share."""

import asyncio
from collections import deque
from typing import NamedTuple, TypedDict

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.corpus.chunks import pack_frame
from shardmill_workers.corpus.reading.records import TextBatch
from shardmill_workers.corpus.scratch import Stored, describe
from shardmill_workers.sizes import GIB, MIB
from shardmill_workers.storage import locations

DOCUMENT_OVERHEAD = 16

# Compressing takes longer than all the reading. It pays only where space or a network counts.
_MOST_BYTES_STORED = 2 * GIB
_STORING_LEVEL = -1000
_MOST_PACKING = 4
_MOST_PACKING_BYTES = 8 * MIB


class Spool(TypedDict):
    file: Stored
    documents: int
    size: int


class _Packing(NamedTuple):
    frame: asyncio.Future[tuple[list[bytes], int]]
    documents: int
    size: int


class Spooler:
    """Compresses in threads, as that takes longer than the reading, which one worker must do.

    Use `contextlib.aclosing`.
    """

    def __init__(self, stem: str, file_bytes: int, source_bytes: int) -> None:
        is_short = source_bytes <= _MOST_BYTES_STORED and not locations.is_url(stem)
        self._level = _STORING_LEVEL if is_short else 1
        self._stem, self._file_bytes = stem, file_bytes
        self._packing: deque[_Packing] = deque()
        self._writer: storage.Writer | None = None
        self._documents = self._size = 0
        self._spools: list[Spool] = []

    @property
    def _location(self) -> str:
        return f"{self._stem}-{len(self._spools)}"

    async def add(self, batch: TextBatch) -> None:
        frame = asyncio.ensure_future(asyncio.to_thread(pack_frame, batch.columns, self._level))
        self._packing.append(_Packing(frame, batch.documents, batch.size))
        while (
            len(self._packing) > _MOST_PACKING
            or sum(packing.size for packing in self._packing) > _MOST_PACKING_BYTES
        ):
            await self._write_oldest()

    async def _write_oldest(self) -> None:
        frame, documents, _ = self._packing.popleft()
        data, size = await frame
        self._writer = self._writer or storage.create(self._location)
        await self._writer.write(*data)
        self._documents += documents
        self._size += size
        if self._size + DOCUMENT_OVERHEAD * self._documents >= self._file_bytes:
            await self._end_file()

    async def _end_file(self) -> None:
        if self._writer is not None:
            await self._writer.finish()
            file = await describe(self._location)
            self._spools.append(Spool(file=file, documents=self._documents, size=self._size))
            self._writer, self._documents, self._size = None, 0, 0

    async def finish(self) -> list[Spool]:
        while self._packing:
            await self._write_oldest()
        await self._end_file()
        return self._spools

    async def aclose(self) -> None:
        await cancel_and_wait(packing.frame for packing in self._packing)
        if self._writer is not None:
            await self._writer.abort()
