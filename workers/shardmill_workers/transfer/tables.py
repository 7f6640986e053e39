"""Transposes small stage-3 pieces in bulk, so that none costs a step of its own.

numpy is imported only when a table is cut: a plain conversion never pays for it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from shardmill_workers.transfer.content import (
    EntryRead,
    GatherRead,
    Notes,
    ScatterRead,
    Slice,
    reads_of,
    value_of,
)

_MOST_READ_PER_WANTED = 2


class _Area(NamedTuple):
    """The same stretch of some neighbouring stripes."""

    first_stripe: int
    stop_stripe: int
    start: int
    stop: int

    @classmethod
    def of(cls, read: GatherRead) -> "_Area":
        stop_stripe = -(-(read.start + read.length) // read.piece)
        return cls(read.start // read.piece, stop_stripe, read.offset, read.offset + read.piece)

    @property
    def size(self) -> int:
        return (self.stop_stripe - self.first_stripe) * (self.stop - self.start)

    def around(self, other: "_Area") -> "_Area":
        return _Area(
            min(self.first_stripe, other.first_stripe),
            max(self.stop_stripe, other.stop_stripe),
            min(self.start, other.start),
            max(self.stop, other.stop),
        )


class GatherTable:
    """Reads that lie side by side in the same stripes: a row of it is read from each stripe."""

    def __init__(self, reads: list[GatherRead], area: _Area) -> None:
        self._wanted, self._area = reads, area
        rows = reads[0].stripes[area.first_stripe : area.stop_stripe]
        self._parts = [part for row in rows for part in row.parts(area.start, area.stop)]
        self.runs = [r for part in self._parts for r in reads_of(part) if isinstance(r, EntryRead)]

    def cut(self) -> None:
        import numpy as np

        area, joined = self._area, b"".join(value_of(part, Notes()) for part in self._parts)
        table = np.frombuffer(joined, "uint8").reshape(-1, area.stop - area.start)
        for read in self._wanted:
            own = _Area.of(read)
            rows = slice(own.first_stripe - area.first_stripe, own.stop_stripe - area.first_stripe)
            whole = memoryview(
                table[rows, own.start - area.start : own.stop - area.start].tobytes()
            )
            read.data = whole[read.start % read.piece :][: read.length]
            read.crc = crc32(read.data)


def _tables_over_one_source(reads: list[GatherRead]) -> Iterator[GatherTable]:
    """A table grows only while much of it is wanted, which bounds both reads and memory."""
    members, area, wanted = list[GatherRead](), _Area.of(reads[0]), 0
    for read in reads:
        own = _Area.of(read)
        if (grown := area.around(own)).size > _MOST_READ_PER_WANTED * (wanted + own.size):
            yield GatherTable(members, area)
            members, grown, wanted = [], own, 0
        members.append(read)
        area, wanted = grown, wanted + own.size
    yield GatherTable(members, area)


def gather_tables(reads: Iterable[GatherRead]) -> list[GatherTable]:
    by_source: defaultdict[int, list[GatherRead]] = defaultdict(list)
    for read in sorted(reads, key=attrgetter("offset")):
        by_source[id(read.stripes)].append(read)
    return [table for alike in by_source.values() for table in _tables_over_one_source(alike)]


class ScatterTable:
    """Neighbouring rows of one group: a stretch of each content is read for all of them."""

    def __init__(self, rows: list[ScatterRead]) -> None:
        self._rows, group, first = rows, rows[0].group, rows[0].index
        self._height = height = rows[-1].index + 1 - first
        self._columns = [
            list(Slice(content, first * piece, height * piece).parts(0, height * piece))
            for content, piece in zip(group.contents, group.pieces, strict=True)
        ]
        self.reads = [read for parts in self._columns for part in parts for read in reads_of(part)]

    def cut(self, notes: Notes) -> None:
        import numpy as np

        columns = (b"".join(value_of(part, notes) for part in parts) for parts in self._columns)
        table = np.concatenate(
            [np.frombuffer(column, "uint8").reshape(self._height, -1) for column in columns], axis=1
        )
        for row in self._rows:
            whole = table[row.index - self._rows[0].index].data
            row.data = whole[row.start : row.start + row.length]
            row.crc = crc32(row.data)


def scatter_tables(rows: Iterable[ScatterRead]) -> list[ScatterTable]:
    groups: list[list[ScatterRead]] = []
    for row in sorted(rows, key=lambda row: (id(row.group), row.index)):
        last = groups[-1][-1] if groups else None
        if last and last.group is row.group and row.index <= last.index + 1:
            groups[-1].append(row)
        else:
            groups.append([row])
    return [ScatterTable(group) for group in groups]
