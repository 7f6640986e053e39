"""One task: reads its lanes a window at a time, with read-ahead, and writes them.

Every byte passes through here, since the CRCs need it. That leaves little to gain from
`copy_file_range`. Reflinks need offsets aligned to blocks, which tensors in a partition lack, and
S3's UploadPartCopy needs runs of 5 MiB, which headers, small tensors and stage-3 pieces are not.
"""

import heapq
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypedDict

from zlib_ng.zlib_ng import crc32, crc32_combine

from shardmill_workers.concurrency import read_ahead
from shardmill_workers.engines.execution import release_memory
from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.pipeline.plan import Advance, Staging
from shardmill_workers.storage import Buffer, Traits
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
from shardmill_workers.transfer.lane_writers import LaneWriters
from shardmill_workers.transfer.outputs import GATHER_BYTES, Lane, LaneGroup, Order, Output
from shardmill_workers.transfer.uploads import Tag, Target

_MOST_WINDOW_STEPS = 16_384
_BIT_BYTES = 2 << 20
_LEAST_PIECE_BYTES = 40
"""What a piece of a row counts for: making it takes far more memory than it holds."""


class TaskResult(TypedDict):
    read: str
    """A packed `ReadLog`."""
    written: list[list[int]]
    """For outputs that several lanes share: output, segment, start, length and CRC."""
    notes: list[list[Any]]
    """A kind, a name, and any figures."""
    parts: list[Tag]
    """Those that it has sent to shared uploads."""


def _blank(patch: Patch, start: int, stop: int) -> Patch:
    """Keeps the room of a late patch, or of some of it."""
    return Patch(patch.template[start:stop], ())


class _LaneState:
    def __init__(self, lane: Lane, output: Output, bounds: Sequence[int]) -> None:
        self.lane = lane
        self.output = output
        self.bounds = bounds
        self.is_whole = lane.stop - lane.start == bounds[-1]
        self.has_checksums = output.has_checksums
        self.crcs: dict[int, int] = {}

    def steps(self) -> Iterator["_Step"]:
        """Steps that read nothing take a neighbour's place, so files open late and close early."""
        waiting: list[tuple[int, Part | Patch | None]] = []
        place = None
        for index, part in self._parts():
            reads = [] if part is None or isinstance(part, Patch) else reads_of(part)
            if isinstance(part, ScatterRead):
                # Ranks' files are laid out alike, so this keeps them in step.
                place = (index, part.group.number)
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
                yield (
                    index,
                    segment if self._can_fill(index, segment) else _blank(segment, start, stop),
                )
            else:
                for part in segment.parts(start, stop):
                    yield index, part
        yield -1, None  # the end

    def _can_fill(self, index: int, patch: Patch) -> bool:
        first = index - patch.reach
        return self.lane.start <= self.bounds[first] and self.bounds[index + 1] <= self.lane.stop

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


def _windows(steps: Iterable[_Step], window_bytes: int) -> Iterator[list[_Step]]:
    window: list[_Step] = []
    size = 0
    for step in steps:
        window.append(step)
        _, _, _, part, reads = step
        if isinstance(part, Derived):
            size += max(part.length, sum(read.length for read in reads))
        elif isinstance(part, ScatterRead):
            size += max(part.length, len(part.group.pieces) * _LEAST_PIECE_BYTES)
        elif reads:
            size += reads[0].length
        if size >= window_bytes or len(window) >= _MOST_WINDOW_STEPS:
            yield window
            window, size = [], 0
    if window:
        yield window


def _gathering_windows(steps: Iterable[_Step]) -> Iterator[list[_Step]]:
    """A long segment starts a window, or its start and its end would each cost a pass over the
    ranks."""
    count = 0
    last: tuple[_LaneState, int] | None = None

    def long_segments_so_far(step: _Step) -> int:
        nonlocal count, last
        _, state, index, _, _ = step
        if (state, index) != last:
            last = state, index
            count += index >= 0 and state.bounds[index + 1] - state.bounds[index] > GATHER_BYTES / 2
        return count

    for _, some in groupby(steps, long_segments_so_far):
        yield from _windows(some, GATHER_BYTES)


def windows_of(
    outputs: Mapping[int, Output], group: LaneGroup, window_bytes: int
) -> tuple[list[_LaneState], Iterator[list[_Step]]]:
    bounds = {number: outputs[number].bounds() for number in {lane.output for lane in group.lanes}}
    states = [_LaneState(lane, outputs[lane.output], bounds[lane.output]) for lane in group.lanes]
    streams = [state.steps() for state in states]
    if group.order is Order.GATHERED:
        return states, _gathering_windows(chain(*streams))
    if group.order is Order.INTERLEAVED:
        return states, _windows(heapq.merge(*streams, key=itemgetter(0)), window_bytes)
    return states, _windows(chain(*streams), window_bytes)


class Route(NamedTuple):
    source: Traits
    staging: Staging | None
    """None if the lanes are only read and checked."""
    counts_gaps: bool = True
    targets: Mapping[int, Target] = {}


async def run_lanes(
    outputs: Mapping[int, Output], group: LaneGroup, route: Route, advance: Advance
) -> TaskResult:
    source, staging = route.source, route.staging
    states, unread = windows_of(outputs, group, source.window_bytes)
    log = ReadLog(with_gaps=route.counts_gaps)
    notes = Notes()
    writers = LaneWriters(staging, route.targets) if staging else None

    async def fetched(window: list[_Step], *, apart: bool = False) -> list[_Step]:
        await fetch([read for step in window for read in step[4]], log, notes, apart=apart)
        return window

    async def gathered() -> AsyncGenerator[list[_Step], None]:
        for window in unread:
            if writers:  # the last window's uploads and its holes in the heap would come on top
                await writers.settle()
            release_memory()
            # In bits, since what is cast or copied for a writer comes on top of the window.
            for bit in _windows(_drained(await fetched(window, apart=True)), _BIT_BYTES):
                yield bit

    gathers = group.order is Order.GATHERED
    windows = gathered() if gathers else read_ahead(fetched, unread, source.windows_ahead)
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
        "parts": writers.tags if writers else [],
    }


def _drained(window: list[_Step]) -> Iterator[_Step]:
    window.reverse()
    while window:
        yield window.pop()


async def _deliver(
    window: list[_Step], notes: Notes, writers: LaneWriters | None, advance: Advance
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
            await writers.write(state.lane, state.output.name, state.bounds[-1], produced)
            if state in ended:
                await writers.end(state.lane)
        advance(sum(map(len, produced)))
