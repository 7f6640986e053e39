"""One task: reads its lanes a window at a time, with read-ahead, and writes them."""

import asyncio
import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypedDict

from zlib_ng.zlib_ng import crc32, crc32_combine

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, read_ahead
from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.pipeline.plan import Advance, Staging
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import Buffer, Traits, Writer
from shardmill_workers.transfer.checksums import ReadLog
from shardmill_workers.transfer.content import (
    Derived,
    Notes,
    Part,
    Place,
    Read,
    ScatterRead,
    overlaps,
    reads_of,
    value_of,
)
from shardmill_workers.transfer.fetching import fetch
from shardmill_workers.transfer.outputs import Batch, Lane, Output

_MOST_WINDOW_STEPS = 16_384
_LEAST_PIECE_BYTES = 40
"""What a piece of a row counts for: making it takes far more memory than it holds."""
_MOST_FINISHING = 32
_MOST_FINISHING_BYTES = 40 * MIB


class BatchResult(TypedDict):
    read: str
    """A packed `ReadLog`."""
    written: list[list[int]]
    """For outputs that several lanes share: output, segment, start, length and CRC."""
    notes: list[list[Any]]
    """A kind, a name, and any figures."""


class _LaneState:
    def __init__(self, lane: Lane, output: Output, bounds: Sequence[int]) -> None:
        self.lane = lane
        self.output = output
        self.bounds = bounds
        self.is_whole = lane.stop - lane.start == bounds[-1]
        self.has_checksums = bool(output.segments) and isinstance(output.segments[-1], Patch)
        self.crcs: dict[int, int] = {}
        self.writer: Writer | None = None

    def steps(self) -> Iterator["_Step"]:
        """Steps that read nothing take a neighbour's place, so files open late and close early."""
        waiting: list[tuple[int, Part | Patch | None]] = []
        place = None
        for index, part in self._parts():
            reads = [] if part is None or isinstance(part, Patch) else reads_of(part)
            if isinstance(part, ScatterRead):
                # Ranks' files are laid out alike, so this keeps them in step.
                place = (index, part.band.number)
            elif reads:
                place = reads[0].place
            if place is None and len(waiting) < 4:
                waiting.append((index, part))
                continue
            for earlier in waiting:
                yield place or (0, 0), self, *earlier, []
            waiting.clear()
            yield place or (0, 0), self, index, part, reads
        for earlier in waiting:
            yield (0, 0), self, *earlier, []

    def _parts(self) -> Iterator[tuple[int, Part | Patch | None]]:
        for index, start, stop in overlaps(self.bounds, self.lane.start, self.lane.stop):
            segment = self.output.segments[index]
            if isinstance(segment, Patch):
                yield index, segment
            else:
                for part in segment.parts(start, stop):
                    yield index, part
        yield -1, None  # the end

    def produce(self, index: int, part: Part | Patch, notes: Notes) -> Buffer:
        if isinstance(part, Patch):
            return part.filled([self.crcs[index - back] for _, back in part.slots])
        data = value_of(part, notes)
        if self.has_checksums:
            crc = crc32(data) if isinstance(part, Derived) else part.crc
            self.crcs[index] = crc32_combine(self.crcs.get(index, 0), crc, len(data))
        return data

    def shared_crcs(self) -> Iterator[list[int]]:
        if self.has_checksums and not self.is_whole:
            for index, start, stop in overlaps(self.bounds, self.lane.start, self.lane.stop):
                if index in self.crcs:
                    yield [self.lane.output, index, start, stop - start, self.crcs[index]]


_Step = tuple[Place, _LaneState, int, Part | Patch | None, list[Read]]
"""Its place in the source, its lane and segment, what it writes, and the reads that it needs."""


def _steps(states: Sequence[_LaneState], interleaved: bool) -> Iterable[_Step]:
    streams = [state.steps() for state in states]
    return heapq.merge(*streams, key=itemgetter(0)) if interleaved else chain(*streams)


def _windows(steps: Iterable[_Step], window_bytes: int) -> Iterator[list[_Step]]:
    window: list[_Step] = []
    size = 0
    for step in steps:
        window.append(step)
        _, _, _, part, reads = step
        if isinstance(part, Derived):
            size += max(part.length, sum(read.length for read in reads))
        elif isinstance(part, ScatterRead):
            size += max(part.length, len(part.band.pieces) * _LEAST_PIECE_BYTES)
        elif reads:
            size += reads[0].length
        if size >= window_bytes or len(window) >= _MOST_WINDOW_STEPS:
            yield window
            window, size = [], 0
    if window:
        yield window


class _Writers:
    """Opens each lane's writer at its first write, and lets it finish in the background."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._writer_bytes = storage.traits(staging.files).writer_bytes
        self._open: set[Writer] = set()
        self._finishing: deque[tuple[asyncio.Future[None], int]] = deque()

    async def write(self, state: _LaneState, buffers: list[Buffer], is_last: bool) -> None:
        lane = state.lane
        if (writer := state.writer) is None:
            path = self._staging.path(state.output.name)
            writer = state.writer = (
                storage.create(path, lane.stop)
                if state.is_whole
                else storage.write_at(path, lane.start)
            )
            writer.bypass_cache()
            self._open.add(writer)
        if buffers:
            await writer.write(*buffers)
        if is_last:
            state.writer = None
            held = min(lane.stop - lane.start, self._writer_bytes)
            self._finishing.append((asyncio.ensure_future(self._finish(writer)), held))
            await self.drain(_MOST_FINISHING)

    async def _finish(self, writer: Writer) -> None:
        await writer.finish()
        self._open.remove(writer)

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
        await asyncio.gather(*(writer.abort() for writer in self._open), return_exceptions=True)


class Route(NamedTuple):
    source: Traits
    staging: Staging | None
    """None if the lanes are only read and checked."""
    counts_gaps: bool = True


async def run_batch(
    outputs: Mapping[int, Output], batch: Batch, route: Route, advance: Advance
) -> BatchResult:
    source, staging = route.source, route.staging
    bounds = {number: outputs[number].bounds() for number in {lane.output for lane in batch.lanes}}
    states = [_LaneState(lane, outputs[lane.output], bounds[lane.output]) for lane in batch.lanes]
    steps = _steps(states, batch.interleaved)
    log = ReadLog(with_gaps=route.counts_gaps)
    notes = Notes()
    writers = _Writers(staging) if staging else None

    async def fetched(window: list[_Step]) -> list[_Step]:
        await fetch([read for step in window for read in step[4]], log, notes)
        return window

    windows = read_ahead(fetched, _windows(steps, source.window_bytes), source.windows_ahead)
    try:
        async with aclosing(windows):
            async for window in windows:
                await _deliver(window, notes, writers, advance)
        if writers:
            await writers.drain(0)
    finally:
        if writers:
            await writers.abort()
    written = [crcs for state in states for crcs in state.shared_crcs()]
    return {
        "read": log.packed(),
        "written": written,
        "notes": [[*note, *notes[note]] for note in sorted(notes)],
    }


async def _deliver(
    window: list[_Step], notes: Notes, writers: _Writers | None, advance: Advance
) -> None:
    buffers: dict[_LaneState, list[Buffer]] = {}
    ended = set()
    for _, state, index, part, _ in window:
        produced = buffers.setdefault(state, [])
        if part is None:
            ended.add(state)
        else:
            produced.append(state.produce(index, part, notes))
    window.clear()
    for state, produced in buffers.items():
        if writers:
            await writers.write(state, produced, state in ended)
        advance(sum(map(len, produced)))
