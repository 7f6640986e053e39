"""Transposes small stage-3 pieces in bulk, so that none costs a step of its own.

numpy is imported only when a table is cut: a plain conversion never pays for it.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from zlib_ng.zlib_ng import crc32

from shardmill_workers.transfer.content import Comb, Notes, Row, Run, Slice, reads_of, value_of

T = TypeVar("T")


def _neighbours(items: Iterable[T], follows: Callable[[T, T], bool]) -> list[list[T]]:
    groups: list[list[T]] = []
    for item in items:
        if groups and follows(groups[-1][-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


class CombTable:
    """Combs that lie side by side in the same stripes: a row of it is read from each stripe."""

    def __init__(self, combs: list[Comb]) -> None:
        self._combs, self._start = combs, combs[0].offset
        stop = max(comb.offset + comb.piece for comb in combs)
        self._parts = [part for row in combs[0].stripes for part in row.parts(self._start, stop)]
        self.runs = [r for part in self._parts for r in reads_of(part) if isinstance(r, Run)]

    def cut(self) -> None:
        import numpy as np

        joined = b"".join(value_of(part, set()) for part in self._parts)
        table = np.frombuffer(joined, "uint8").reshape(len(self._combs[0].stripes), -1)
        for comb in self._combs:
            first = comb.offset - self._start
            whole = memoryview(table[:, first : first + comb.piece].tobytes())
            comb.data = whole[comb.start : comb.start + comb.length]
            comb.crc = crc32(comb.data)


def comb_tables(combs: Iterable[Comb]) -> list[CombTable]:
    def follows(last: Comb, comb: Comb) -> bool:
        return last.stripes is comb.stripes and comb.offset <= last.offset + 2 * last.piece

    ordered = sorted(combs, key=lambda comb: (id(comb.stripes), comb.offset))
    return [CombTable(group) for group in _neighbours(ordered, follows)]


class BandTable:
    """Neighbouring rows of one band: a stretch of each content is read for all of them."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows, band, first = rows, rows[0].band, rows[0].index
        self._height = height = rows[-1].index + 1 - first
        self._columns = [
            list(Slice(content, first * piece, height * piece).parts(0, height * piece))
            for content, piece in zip(band.contents, band.pieces, strict=True)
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


def band_tables(rows: Iterable[Row]) -> list[BandTable]:
    def follows(last: Row, row: Row) -> bool:
        return last.band is row.band and row.index <= last.index + 1

    ordered = sorted(rows, key=lambda row: (id(row.band), row.index))
    return [BandTable(group) for group in _neighbours(ordered, follows)]
