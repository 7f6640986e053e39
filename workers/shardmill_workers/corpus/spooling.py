"""Writes the documents of a file that is slow to read into spools, which all workers can share."""

import asyncio
from collections import deque
from typing import NamedTuple, TypedDict

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.corpus.chunks import pack_frame
from shardmill_workers.corpus.reading.records import TextBatch
from shardmill_workers.corpus.scratch import ScratchFile, describe
from shardmill_workers.sizes import GIB, MIB
from shardmill_workers.storage import locations

DOCUMENT_OVERHEAD = 16

# Compressing takes longer than all the reading. It pays only where space or a network counts.
_MOST_BYTES_STORED = 2 * GIB
_STORING_LEVEL = -1000
_MOST_PENDING = 16
_MOST_PENDING_BYTES = 8 * MIB


class Spool(TypedDict):
    file: ScratchFile
    documents: int
    size: int


class _Pending(NamedTuple):
    written: asyncio.Future[None]
    size: int


class Spooler:
    """Compresses and writes behind the reading, which one worker must do and so must not wait.

    Use `contextlib.aclosing`.
    """

    def __init__(self, stem: str, file_bytes: int, source_bytes: int) -> None:
        is_short = source_bytes <= _MOST_BYTES_STORED and not locations.is_url(stem)
        self._level = _STORING_LEVEL if is_short else 1
        self._stem, self._file_bytes = stem, file_bytes
        self._pending: deque[_Pending] = deque()
        self._writer: storage.Writer | None = None
        self._documents = self._size = 0
        self._spools: list[Spool] = []

    @property
    def _location(self) -> str:
        return f"{self._stem}-{len(self._spools)}"

    async def add(self, batch: TextBatch) -> None:
        before = self._pending[-1].written if self._pending else None
        self._pending.append(
            _Pending(asyncio.ensure_future(self._write(batch, before)), batch.size)
        )
        while (
            len(self._pending) > _MOST_PENDING
            or sum(pending.size for pending in self._pending) > _MOST_PENDING_BYTES
        ):
            await self._pending[0].written
            self._pending.popleft()

    async def _write(self, batch: TextBatch, before: asyncio.Future[None] | None) -> None:
        data, size = await asyncio.to_thread(pack_frame, batch.columns, self._level)
        if before:
            await before
        self._writer = self._writer or storage.create(self._location)
        await self._writer.write(*data)
        self._documents += batch.documents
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
        if self._pending:
            await self._pending[-1].written
        await self._end_file()
        return self._spools

    async def aclose(self) -> None:
        await cancel_and_wait(pending.written for pending in self._pending)
        if self._writer is not None:
            await self._writer.abort()
