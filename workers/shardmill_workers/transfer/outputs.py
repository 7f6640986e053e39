"""Output files, and how they are cut into lanes and dealt into tasks."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.sizes import GIB, KIB, MIB
from shardmill_workers.storage import Traits
from shardmill_workers.transfer.content import Constant, Content
from shardmill_workers.transfer.stripes import Stripe

Segment = Content | Patch

_TASKS = 32
_LEAST_TASK_BYTES = 16 * MIB
_MOST_TASK_BYTES = GIB
_FILE_COST_BYTES = 64 * KIB
"""Making a file takes about as long as moving this much."""
_WIDE_SPREAD = 16
"""From this many stripes on, one output at a time would make requests small."""
_MOST_OPEN_LANES = 128
_WRITER_BUDGET = 96 * MIB


@dataclass(slots=True)
class Output:
    name: str
    segments: Sequence[Segment]

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    def contents(self) -> list[Content]:
        """All of a file that holds no checksum of its own."""
        return [segment for segment in self.segments if isinstance(segment, Content)]

    def bounds(self) -> list[int]:
        return list(accumulate((segment.size for segment in self.segments), initial=0))


class Lane(NamedTuple):
    """A stretch of one output that one task writes in order."""

    output: int
    start: int
    stop: int


class Batch(NamedTuple):
    """One task's lanes. If `interleaved`, all advance together, in the order of the source."""

    lanes: list[Lane]
    interleaved: bool

    @property
    def size(self) -> int:
        return sum(lane.stop - lane.start for lane in self.lanes)


class Schedule(NamedTuple):
    batches: list[Batch]
    late_patches: dict[int, list[int]]
    """By output: the segments that wait for the CRCs of several lanes."""


def _cut(
    number: int, output: Output, task_bytes: int, late_patches: list[int]
) -> Iterator[tuple[Lane, Content | None, int]]:
    """Yield each lane with the content and offset that it first reads."""
    bounds = output.bounds()
    start, first_whole = 0, 0  # segments from `first_whole` on lie wholly in the open lane
    lead: tuple[Content | None, int] = (None, 0)
    for index, segment in enumerate(output.segments):
        begin, end = bounds[index], bounds[index + 1]
        if isinstance(segment, Patch):
            if any(index - back < first_whole for _, back in segment.slots):
                late_patches.append(index)
                if start < begin:
                    yield Lane(number, start, begin), *lead
                start, lead = end, (None, 0)
                first_whole = index + 1
        elif segment.size and not isinstance(segment, Constant):
            # Each lane opens its file anew, which all ranks would pay for every small sub-group.
            stays = isinstance(segment, Stripe) and end - start < _FILE_COST_BYTES
            is_apart = segment.spread >= _WIDE_SPREAD and not stays
            if lead[0] is not None and (is_apart or end - start > task_bytes):
                yield Lane(number, start, begin), *lead
                start, first_whole, lead = begin, index, (None, 0)
            if lead[0] is None:
                lead = (segment, 0)
            pieces = -(-segment.size // task_bytes)
            step = -(-segment.size // pieces // MIB) * MIB or segment.size
            for offset in range(step, segment.size, step):
                yield Lane(number, start, begin + offset), *lead
                start, first_whole, lead = begin + offset, index + 1, (segment, offset)
    if start < bounds[-1]:
        yield Lane(number, start, bounds[-1]), *lead


def _whole(number: int, output: Output) -> tuple[Lane, Content | None, int]:
    contents = [s for s in output.segments if not isinstance(s, Patch | Constant) and s.size]
    return Lane(number, 0, output.size), max(contents, key=lambda c: c.size, default=None), 0


def schedule(outputs: Sequence[Output], destination: Traits | None) -> Schedule:
    """Deal lanes that are neighbours in the source into the same task.

    Without a destination, the outputs are only read.
    """
    total = sum(output.size + _FILE_COST_BYTES for output in outputs)
    task_bytes = min(max(total // _TASKS, _LEAST_TASK_BYTES), _MOST_TASK_BYTES)
    can_cut = destination is None or destination.writes_at_offsets
    placed, late_patches = [], {}
    for number, output in enumerate(outputs):
        late: list[int] = []
        lanes = list(_cut(number, output, task_bytes, late)) if can_cut else []
        if late:
            late_patches[number] = late
        for lane, content, offset in lanes or [_whole(number, output)]:
            is_wide = content is not None and content.spread >= _WIDE_SPREAD
            placed.append((is_wide, content.place(offset) if content else (-1, 0), lane))

    batches: list[Batch] = []
    cost = held = 0
    for is_wide, _, lane in sorted(placed):
        size = lane.stop - lane.start
        holds = min(size, destination.writer_bytes) if destination and is_wide else 0
        if (
            not batches
            or batches[-1].interleaved != is_wide
            or cost + size > task_bytes + MIB
            or held + holds > _WRITER_BUDGET
            or (is_wide and len(batches[-1].lanes) == _MOST_OPEN_LANES)
        ):
            batches.append(Batch([], is_wide))
            cost = held = 0
        batches[-1].lanes.append(lane)
        cost, held = cost + size + _FILE_COST_BYTES, held + holds
    return Schedule(batches, late_patches)


def signature(outputs: Sequence[Output], batches: Sequence[Batch]) -> str:
    """Changes with the layout of any file or task, so that no job resumes under another."""
    digest = hashlib.sha256()
    for output in outputs:
        known = [crc32(segment.data) for segment in output.segments if type(segment) is Constant]
        digest.update(repr((output.name, output.bounds(), known)).encode())
    for batch in batches:
        digest.update(repr(list(map(tuple, batch.lanes))).encode())
    return digest.hexdigest()
