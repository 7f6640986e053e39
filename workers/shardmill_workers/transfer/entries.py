"""The entries of a job's source files, in arrays: there can be ranks times tensors of them."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer.content import (
    FILE_SHIFT,
    PART_BYTES,
    Content,
    EntryRead,
    Part,
    SourceEntry,
    Stored,
    overlaps,
)


class EntryLayout(NamedTuple):
    """Where a file's entries lie, in their order. The files of many ranks share one."""

    keys: tuple[str, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(slots=True, eq=False)
class EntryTable:
    file: FileInfo
    first: int
    """The number of its first entry."""
    prefix: str
    """What an entry's name has before its key."""
    layout: EntryLayout
    crcs: "array[int] | None"

    def __getitem__(self, index: int) -> SourceEntry:
        keys, offsets, sizes = self.layout
        name, crc = self.prefix + keys[index], self.crcs[index] if self.crcs else None
        return SourceEntry(self.first + index, self.file, name, offsets[index], sizes[index], crc)


class Sources(NamedTuple):
    files: Sequence[FileInfo]
    """They are numbered from 1."""
    tables: Mapping[int, EntryTable]
    """Of the torch files, by the numbers of their first entries."""

    def entry(self, number: int) -> SourceEntry:
        table = self.tables[number >> FILE_SHIFT << FILE_SHIFT]
        return table[number - table.first]


class WholeEntries(Content):
    """Some of a file's entries, joined."""

    def __init__(self, table: EntryTable, indices: Sequence[int]) -> None:
        self._table, self._indices = table, array("I", indices)
        self.size = sum(table.layout.sizes[index] for index in indices)

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        sizes = (self._table.layout.sizes[index] for index in self._indices)
        for which, first, last in overlaps(list(accumulate(sizes, initial=0)), start, stop):
            entry = self._table[self._indices[which]]
            yield from Stored(entry, 0, entry.size).parts(first, last)


class Holder(NamedTuple):
    """A file that holds a piece of each of many contents."""

    table: EntryTable
    places: Sequence[tuple[int, int]]
    """For each content: the index of an entry, and an offset in it."""


@dataclass(slots=True, eq=False)
class HeldInPieces(Content):
    """Every holder's piece of one content, joined and cut to `size`. Many share one `holders`."""

    holders: Sequence[Holder]
    number: int
    piece: int
    size: int

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        while start < stop:
            which, first = divmod(start, self.piece)
            table, places = self.holders[which]
            index, offset = places[self.number]
            length = min(self.piece - first, stop - start, PART_BYTES)
            yield EntryRead(table[index], offset + first, length)
            start += length

    @property
    def spread(self) -> int:
        return len(self.holders)

    def spread_of(self, size: int) -> int:
        return min(self.spread, size // max(self.piece, 1) + 2)
