"""The writers of one task's lanes."""

import asyncio
from collections import deque
from collections.abc import Mapping

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.pipeline.plan import Staging
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import Buffer, Writer
from shardmill_workers.transfer.outputs import Lane
from shardmill_workers.transfer.uploads import PartWriter, Tag, Target

_MOST_FINISHING = 32
"""On a disk. A blob store lets more requests through the further away it is."""
_MOST_UPLOADING = 128
_MOST_FINISHING_BYTES = 28 * MIB
"""With the windows that are read ahead, this keeps two workers and their parent in 300 MB."""


class LaneWriters:
    """Opens each lane's writer at its first write, and lets it finish in the background."""

    def __init__(self, staging: Staging, targets: Mapping[int, Target]) -> None:
        self.tags: list[Tag] = []
        self._staging, self._targets = staging, targets
        self._writer_bytes = storage.traits(staging.files).writer_bytes
        self._open: dict[Lane, Writer] = {}
        self._finishing: deque[tuple[asyncio.Future[None], int]] = deque()

    def _start(self, lane: Lane, name: str, size: int) -> Writer:
        if target := self._targets.get(lane.output):
            return PartWriter(target, lane.start, self.tags, self._writer_bytes)
        if lane.stop - lane.start == size:
            return storage.create(self._staging.path(name), size)
        return storage.write_at(self._staging.path(name), lane.start)

    async def write(self, lane: Lane, name: str, size: int, buffers: list[Buffer]) -> None:
        """`name` and `size` are those of the lane's whole output."""
        if (writer := self._open.get(lane)) is None:
            writer = self._open[lane] = self._start(lane, name, size)
            writer.bypass_cache()
        if buffers:
            await writer.write(*buffers)

    async def end(self, lane: Lane) -> None:
        held = min(lane.stop - lane.start, self._writer_bytes)
        self._finishing.append((asyncio.ensure_future(self._finish(lane)), held))
        await self.drain(_MOST_UPLOADING if self._writer_bytes else _MOST_FINISHING)

    async def _finish(self, lane: Lane) -> None:
        await self._open[lane].finish()
        del self._open[lane]

    async def settle(self) -> None:
        """Wait for all that is on its way."""
        await self.drain(0)
        for writer in self._open.values():
            if isinstance(writer, PartWriter):
                await writer.wait(0)

    async def drain(self, most: int) -> None:
        finishing = self._finishing
        while finishing and (
            finishing[0][0].done()
            or len(finishing) > most
            or sum(held for future, held in finishing if not future.done()) > _MOST_FINISHING_BYTES
        ):
            await finishing[0][0]
            finishing.popleft()

    async def abort(self) -> None:
        await cancel_and_wait(future for future, _ in self._finishing)
        writers = self._open.values()
        await asyncio.gather(*(writer.abort() for writer in writers), return_exceptions=True)
