"""Byte strings that are cut into equal pieces, one for each of many files, and the reverse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.transfer.content import (
    Content,
    GatherRead,
    Part,
    ScatterGroup,
    ScatterRead,
    Slice,
    overlaps,
)

_FEWEST_GATHERED = 16
_MOST_TABLED_BYTES = 4 * MIB
_TINY_PIECE_BYTES = 512
_FEWEST_SCATTERED = 32
_ROW_BYTES = 16 * KIB
_MOST_GROUP_PIECES = 1024


def are_tiny(stripes: Sequence[Content], count: int) -> bool:
    """Whether `count` pieces in each stripe would cost more to follow than to move."""
    return len(stripes) >= _FEWEST_GATHERED and stripes[0].size < count * _TINY_PIECE_BYTES


@dataclass(slots=True, eq=False)
class Gathered(Content):
    """The same stretch of every stripe, joined and cut to `size`. Many share one `stripes`."""

    stripes: Sequence[Content]
    offset: int
    piece: int
    size: int
    among_tiny: bool = False

    @property
    def _is_tabled(self) -> bool:
        return self.among_tiny and self.size <= _MOST_TABLED_BYTES

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        if self._is_tabled and stop - start > self.piece * (_FEWEST_GATHERED // 2):
            yield GatherRead(
                self.stripes, self.offset, self.piece, start, stop - start, self.place(0)
            )
            return
        while start < stop:
            index, first = divmod(start, self.piece)
            last = min(self.piece, first + stop - start)
            yield from self.stripes[index].parts(self.offset + first, self.offset + last)
            start += last - first

    @property
    def spread(self) -> int:
        return 1 if self._is_tabled else len(self.stripes)

    def spread_of(self, size: int) -> int:
        return min(self.spread, size // max(self.piece, 1) + 2)


class Striping:
    """Contents that are each cut into pieces of their own size, the last padded with zeros."""

    def __init__(self, contents: Sequence[Content], pieces: Sequence[int], count: int) -> None:
        self.contents = contents
        self.pieces = pieces
        self.count = count
        self.bounds = list(accumulate(pieces, initial=0))
        self.groups: list[ScatterGroup] = []
        """Empty unless the pieces are many and small. `bounds` are then those of the groups."""
        are_small = self.bounds[-1] < len(pieces) * _ROW_BYTES and max(pieces) <= _MOST_TABLED_BYTES
        if count >= _FEWEST_SCATTERED and are_small:
            self.groups = list(self._form_groups())
            self.bounds = list(accumulate((sum(group.pieces) for group in self.groups), initial=0))

    def _form_groups(self) -> Iterator[ScatterGroup]:
        filled = (index for index, piece in enumerate(self.pieces) if piece)
        groups = groupby(
            filled, key=lambda i: (self.bounds[i] // _ROW_BYTES, i // _MOST_GROUP_PIECES)
        )
        for number, (_, group) in enumerate(groups):
            members = list(group)
            contents = [self.contents[index] for index in members]
            yield ScatterGroup(number, contents, [self.pieces[index] for index in members])


class Stripe(Content):
    """One piece of every content, joined."""

    __slots__ = ("_index", "_striping", "size")

    def __init__(self, striping: Striping, index: int) -> None:
        self._striping, self._index, self.size = striping, index, striping.bounds[-1]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        striping = self._striping
        for which, first, last in overlaps(striping.bounds, start, stop):
            if striping.groups:
                yield ScatterRead(striping.groups[which], self._index, first, last - first)
                continue
            piece = striping.pieces[which]
            stretch = Slice(striping.contents[which], self._index * piece, piece)
            yield from stretch.parts(first, last)

    @property
    def spread(self) -> int:
        return self._striping.count if self._striping.groups else 1
