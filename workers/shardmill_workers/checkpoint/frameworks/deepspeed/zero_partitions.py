"""Where DeepSpeed puts each parameter among the ranks. Both reading and resharding use it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_PARAMETER_ALIGNMENT_BYTES = 16


class Fragment(NamedTuple):
    """The elements of one parameter that one rank holds."""

    parameter: int
    start: int
    """In the parameter."""
    offset: int
    """In the rank's partition."""
    numel: int


class FlatLayout:
    """Stages 1 and 2: parameters are joined, each followed by a gap, and cut into equal parts."""

    def __init__(
        self, sizes: Sequence[int], gaps: Sequence[int], ranks: int, padding: int | None = None
    ) -> None:
        self.sizes = sizes
        self.ranks = ranks
        *self.starts, self.total = accumulate(map(sum, zip(sizes, gaps, strict=True)), initial=0)
        self.padding = -self.total % (2 * ranks) if padding is None else padding
        self.partition = (self.total + self.padding) // ranks

    def filled(self, rank: int) -> int:
        """How many of a rank's elements are not the padding at the end."""
        return min(max(self.total - rank * self.partition, 0), self.partition)

    def fragments(self, rank: int) -> Iterator[Fragment]:
        begin, end = rank * self.partition, (rank + 1) * self.partition
        first = max(bisect_right(self.starts, begin) - 1, 0)
        for index in range(first, bisect_left(self.starts, end)):
            start = self.starts[index]
            low, high = max(start, begin), min(start + self.sizes[index], end)
            if low < high:
                yield Fragment(index, low - start, low - begin, high - low)


def alignment_gaps(sizes: Sequence[int], element_bytes: int) -> list[int]:
    """The gaps that `parameter_alignment` leaves. The last parameter has none."""
    unit = _PARAMETER_ALIGNMENT_BYTES // math.gcd(_PARAMETER_ALIGNMENT_BYTES, element_bytes)
    return [-size % unit for size in sizes[:-1]] + [0]


def round_robin(declared: Sequence[T], ranks: int) -> list[T]:
    return [item for first in range(min(ranks, len(declared))) for item in declared[first::ranks]]


def undo_round_robin(stored: Sequence[T], ranks: int) -> list[T]:
    places = round_robin(range(len(stored)), ranks)
    return [stored[index] for index in sorted(range(len(stored)), key=places.__getitem__)]


def piece_size(size: int, ranks: int) -> int:
    """Stage 3: each rank's share of one parameter."""
    return -(-size // ranks)


def stage3_padding(sizes: Sequence[int], ranks: int) -> list[int]:
    """How many of each rank's elements only fill up a piece."""
    changes = [0] * (ranks + 2)
    for size in filter(None, sizes):
        full, rest = divmod(size, piece := piece_size(size, ranks))
        changes[full] += piece - rest
        changes[full + 1] += rest
    return list(accumulate(changes))[:ranks]


def sub_groups(sizes: Sequence[int], ranks: int, limit: int) -> list[range]:
    """Stage 3: a sub-group closes once a rank's share of it reaches `limit`."""
    pieces = [piece_size(size, ranks) for size in sizes]
    if limit >= sum(pieces):
        return [range(len(sizes))]
    found, first, held = [], 0, 0
    for index, piece in enumerate(pieces, start=1):
        held += piece
        if held >= limit or index == len(pieces):
            found.append(range(first, index))
            first, held = index, 0
    return found


def expert_ranks(dp: int, ep: int, data_first: bool) -> list[range]:
    """For each expert-parallel rank: the data-parallel ranks that share its experts."""
    count = dp // ep
    if data_first:
        return [range(index * count, (index + 1) * count) for index in range(ep)]
    return [range(index, dp, ep) for index in range(ep)]
