"""Byte strings that are cut into equal pieces, one for each of many files, and the reverse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from shardmill_workers.transfer.content import Content, Part, Slice, overlaps


@dataclass(slots=True, eq=False)
class Gathered(Content):
    """The same stretch of every stripe, joined and cut to `size`. Many share one `stripes`."""

    stripes: Sequence[Content]
    offset: int
    piece: int
    size: int

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        while start < stop:
            index, first = divmod(start, self.piece)
            last = min(self.piece, first + stop - start)
            yield from self.stripes[index].parts(self.offset + first, self.offset + last)
            start += last - first

    @property
    def spread(self) -> int:
        return len(self.stripes)


class Striping:
    """Contents that are each cut into pieces of their own size, the last padded with zeros."""

    def __init__(self, contents: Sequence[Content], pieces: Sequence[int]) -> None:
        self.contents = contents
        self.pieces = pieces
        self.bounds = list(accumulate(pieces, initial=0))


class Stripe(Content):
    """One piece of every content, joined."""

    __slots__ = ("_index", "_striping", "size")

    def __init__(self, striping: Striping, index: int) -> None:
        self._striping, self._index, self.size = striping, index, striping.bounds[-1]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        striping = self._striping
        for which, first, last in overlaps(striping.bounds, start, stop):
            piece = striping.pieces[which]
            stretch = Slice(striping.contents[which], self._index * piece, piece)
            yield from stretch.parts(first, last)
