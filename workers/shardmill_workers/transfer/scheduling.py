"""Cuts outputs into lanes, and deals those into tasks."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.sizes import GIB, KIB, MIB
from shardmill_workers.storage import Traits
from shardmill_workers.storage.base import ONE_REQUEST_BYTES, part_bytes_for
from shardmill_workers.transfer import uploads
from shardmill_workers.transfer.content import Constant, Content, Place, overlaps, reads_of
from shardmill_workers.transfer.outputs import GATHER_BYTES, Lane, LaneGroup, Order, Output
from shardmill_workers.transfer.stripes import Stripe

_TASKS = 32
_LEAST_TASK_BYTES = 16 * MIB
_MOST_TASK_BYTES = GIB
_SHARE_OF_REST = 8
_LONG_TASK_BYTES = 256 * MIB
_FILE_COST_BYTES = 64 * KIB
"""Making a file takes about as long as moving this much."""
_WIDE_SPREAD = 16
"""From this many stripes on, one output at a time would make requests small."""
_MOST_OPEN_LANES = 128
_WRITER_BUDGET = 96 * MIB
_MOST_TASKS_UNSHARED = 4
_LEAST_PARTS_OF_ZIP = 8
"""In a zip's lane, since one of them may have to go through the store twice."""
_DEAR_REQUEST_BYTES = 256 * KIB
"""Where a request costs less than reading this much, read-ahead gains more than gathering."""
_SAMPLES = 32


class Schedule(NamedTuple):
    groups: list[LaneGroup]
    late_patches: dict[int, list[int]]
    """By output: the segments that wait for the CRCs of several lanes."""
    in_parts: Collection[int] = ()
    """The outputs whose lanes send parts of an upload, which the job begins and completes."""


_Led = tuple[Lane, Content | None, int]
"""A lane, with the content and the offset in it by which the lane is placed."""


def _cut_anywhere(
    number: int, output: Output, task_bytes: int, late_patches: list[int], parts_wide: bool
) -> Iterator[_Led]:
    """Late patches lie between the lanes. With `parts_wide`, each wide content starts a lane."""
    bounds = output.bounds()
    start, first_whole = 0, 0  # segments from `first_whole` on lie wholly in the open lane
    lead: tuple[Content | None, int] = (None, 0)
    for index, segment in enumerate(output.segments):
        begin, end = bounds[index], bounds[index + 1]
        if isinstance(segment, Patch):
            if index - segment.reach < first_whole:
                late_patches.append(index)
                if start < begin:
                    yield Lane(number, start, begin), *lead
                start, lead = end, (None, 0)
                first_whole = index + 1
        elif segment.size and not isinstance(segment, Constant):
            # Each lane opens its file anew, which all ranks would pay for every small sub-group.
            stays = isinstance(segment, Stripe) and end - start < _FILE_COST_BYTES
            is_apart = parts_wide and segment.spread >= _WIDE_SPREAD and not stays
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


def _cut_into_parts(
    number: int, output: Output, task_bytes: int, late_patches: list[int]
) -> Iterator[_Led]:
    """Each lane is some whole parts of an upload, with any late patches in them."""
    bounds = output.bounds()
    part = part_bytes_for(size := bounds[-1])
    step = part * max(task_bytes // part, _LEAST_PARTS_OF_ZIP if output.has_checksums else 1)
    for index, segment in enumerate(output.segments):
        if isinstance(segment, Patch):
            first = bounds[index - segment.reach]
            if first // step != (bounds[index + 1] - 1) // step:
                late_patches.append(index)
    for start in range(0, size, step):
        yield _led_by_largest(Lane(number, start, min(start + step, size)), output, bounds)


def _led_by_largest(lane: Lane, output: Output, bounds: Sequence[int]) -> _Led:
    led: _Led = (lane, None, 0)
    largest = 0
    for index, start, stop in overlaps(bounds, lane.start, lane.stop):
        if stop - start > largest and not isinstance(s := output.segments[index], Patch | Constant):
            led, largest = (lane, s, start), stop - start
    return led


def _gains_by_gathering(outputs: Sequence[Output], sizes: Sequence[int], source: Traits) -> bool:
    """Whether large windows would save half the requests, judged by evenly spaced samples."""
    if source.gap_bytes < _DEAR_REQUEST_BYTES:
        return False
    ends = list(accumulate(sizes, initial=0))
    piecemeal = gathered = 0.0
    for at in range(0, ends[-1], max(1, ends[-1] // _SAMPLES)):
        output = outputs[number := bisect_right(ends, at) - 1]
        index, start, _ = next(overlaps(output.bounds(), at - ends[number], sizes[number]))
        content = output.segments[index]
        if isinstance(content, Patch | Stripe) or content.spread < _WIDE_SPREAD:
            continue
        parts = content.parts(start, min(start + MIB, content.size))
        lengths = [read.length for part in parts for read in reads_of(part)]
        if lengths:  # the longest is a whole piece, and so a large one counts as one of 1 MiB
            piecemeal += 1 / max(lengths)
            gathered += max(content.spread / GATHER_BYTES, 1 / source.gap_bytes / 2)
    return piecemeal > 2 * gathered


def _order_for(lead: Content | None, gathers: bool) -> Order:
    if lead is None or lead.spread < _WIDE_SPREAD:
        return Order.IN_TURN
    return Order.GATHERED if gathers and not isinstance(lead, Stripe) else Order.INTERLEAVED


def schedule(
    outputs: Sequence[Output], source: Traits | None, destination: Traits | None
) -> Schedule:
    """Deal lanes that are neighbours in the source into the same task.

    Without a destination, the outputs are only read.
    """
    sizes = [output.size for output in outputs]
    total = sum(sizes) + len(sizes) * _FILE_COST_BYTES
    task_bytes = min(max(total // _TASKS, _LEAST_TASK_BYTES), _MOST_TASK_BYTES)
    if gathers := source is not None and _gains_by_gathering(outputs, sizes, source):
        task_bytes = max(2, task_bytes // GATHER_BYTES) * GATHER_BYTES
    most_unshared = uploads.most_unshared(total, _MOST_TASKS_UNSHARED * task_bytes)
    placed, late_patches, in_parts = [], {}, []
    for number, (output, size) in enumerate(zip(outputs, sizes, strict=True)):
        late: list[int] = []
        lanes: list[_Led] = []
        if destination is None or destination.writes_at_offsets:
            lanes += _cut_anywhere(number, output, task_bytes, late, not gathers)
            if gathers:
                bounds = output.bounds()
                lanes = [_led_by_largest(lane, output, bounds) for lane, _, _ in lanes]
        elif destination.shares_uploads and size > most_unshared:
            lanes += _cut_into_parts(number, output, task_bytes, late)
            in_parts.append(number)
        elif destination.shares_uploads and gathers and size > ONE_REQUEST_BYTES:
            in_parts.append(number)  # obstore would hold more, and pay dearly for each small piece
        if late:
            late_patches[number] = late
        for lane, lead, offset in lanes or [
            _led_by_largest(Lane(number, 0, size), output, output.bounds())
        ]:
            order, place = _order_for(lead, gathers), lead.place(offset) if lead else (-1, 0)
            if order is Order.GATHERED and lead and 2 * lead.size < size:
                place = (-1, 0)  # a file of many tensors goes on where the one before it ends
            placed.append((order, place, lane))

    return Schedule(_deal(sorted(placed), task_bytes, destination), late_patches, in_parts)


def _deal(
    placed: Sequence[tuple[Order, Place, Lane]], task_bytes: int, destination: Traits | None
) -> list[LaneGroup]:
    writer_bytes = destination.writer_bytes if destination else 0
    left = sum(lane.stop - lane.start for _, _, lane in placed)
    groups: list[LaneGroup] = []
    cost = held = most = 0
    for order, _, lane in placed:
        size, are_all_open = lane.stop - lane.start, order is Order.INTERLEAVED
        holds = min(size, writer_bytes) if are_all_open else 0
        if (
            not groups
            or groups[-1].order is not order
            or cost + size > most + MIB
            or held + holds > _WRITER_BUDGET
            or (are_all_open and len(groups[-1].lanes) == _MOST_OPEN_LANES)
        ):
            groups.append(LaneGroup([], order))
            cost, held, most = 0, 0, task_bytes
            if writer_bytes and order is Order.IN_TURN:
                # An uploading task spends round trips to fill its pipeline and to drain it. So the
                # first are long, and the last are short enough to let all workers end together.
                most = max(task_bytes, min(left // _SHARE_OF_REST, _LONG_TASK_BYTES))
        groups[-1].lanes.append(lane)
        cost, held, left = cost + size + _FILE_COST_BYTES, held + holds, left - size
    return groups
