"""Uploads one object, which appears whole on `finish` or not at all."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any, Protocol

from shardmill_workers.concurrency import uninterrupted
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import MIB, format_size
from shardmill_workers.storage.base import (
    MOST_PARTS,
    ONE_REQUEST_BYTES,
    Blocks,
    Buffer,
    Writer,
    part_bytes_for,
)
from shardmill_workers.storage.guard import Confirm, confirmation
from shardmill_workers.storage.scope import count_traffic

HELD_BYTES = 24 * MIB
_ABORT_SECONDS = 5


class Uploader(Protocol):
    async def put(
        self, location: str, blocks: Collection[Buffer], confirm: Confirm | None
    ) -> bool: ...

    async def put_in_parts(
        self, location: str, blocks: AsyncIterator[Buffer], part_bytes: int, lanes: int
    ) -> None: ...


class _AbandonedError(Exception):
    """Raised into obstore's upload, which then aborts it. Cancelling would leave it dangling."""


class BlobWriter(Writer):
    def __init__(self, store: Uploader, location: str, size: int | None) -> None:
        self._store, self._location = store, location
        self._part_bytes = ONE_REQUEST_BYTES if size is None else part_bytes_for(size)
        self._held_back = ONE_REQUEST_BYTES if (size or 0) <= ONE_REQUEST_BYTES else 0
        self._held = Blocks()
        self._blocks = self._held.closed
        self._upload: asyncio.Future[Any] | None = None
        self._finished = self._aborted = False
        self._supplied, self._taken = asyncio.Event(), asyncio.Event()

    async def write(self, *buffers: Buffer) -> None:
        if self._finished or self._aborted:
            raise ValueError(f"{self._location} is closed")
        for buffer in filter(len, buffers):
            self._held.add(view := memoryview(buffer).cast("B"))
            count_traffic(requests=0, bytes_written=len(view))
        if self._held.size > self._part_bytes * MOST_PARTS:
            limit = format_size(self._part_bytes * MOST_PARTS)
            raise StorageError(f"cannot write {self._location}: it has grown past {limit}")
        if self._held.size <= self._held_back:
            return
        if self._upload is None:
            lanes = max(1, HELD_BYTES // self._part_bytes)
            self._upload = asyncio.ensure_future(
                self._store.put_in_parts(self._location, self._supply(), self._part_bytes, lanes)
            )
            self._upload.add_done_callback(lambda _: self._taken.set())
        while self._blocks and not self._upload.done():
            self._taken.clear()
            self._supplied.set()
            await self._taken.wait()
        if self._upload.done():
            self._upload.result()

    async def _supply(self) -> AsyncIterator[Buffer]:
        while not self._aborted:
            if self._blocks:
                if len(self._blocks) == 1:
                    self._taken.set()
                yield self._blocks.popleft()
            elif self._finished:
                return
            else:
                self._supplied.clear()
                await self._supplied.wait()
        raise _AbandonedError

    async def finish(self) -> None:
        if self._aborted:
            raise ValueError(f"{self._location} is closed")
        self._held.close()
        self._finished = True
        self._supplied.set()
        if self._upload is None:
            whole = self._store.put(self._location, self._blocks, confirmation())
            self._upload = asyncio.ensure_future(whole)
        else:
            count_traffic(requests=1 + -(-self._held.size // self._part_bytes))
        await asyncio.shield(self._upload)
        self._blocks.clear()

    async def abort(self) -> None:
        self._aborted = True
        self._supplied.set()
        if (upload := self._upload) is not None:
            if not upload.done():
                # A request in flight could land after the job has removed its files.
                await uninterrupted(asyncio.wait([upload], timeout=_ABORT_SECONDS))
            if not upload.cancel() and not upload.cancelled():
                upload.exception()  # reported by write or finish, if anyone was waiting
        self._held.close().clear()
