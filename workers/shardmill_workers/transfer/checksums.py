"""Combines the CRCs of stretches that tasks read into the CRCs of whole entries."""

import base64
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from zlib_ng.zlib_ng import crc32_combine

from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer.content import FILE_SHIFT, Content, SourceEntry

RangeCrc = tuple[int, int, int]
"""A start, a length and a CRC."""

_MOST_STRETCHES = 256
_SCATTERED = -1
"""In place of a start: many stretches, folded into their total length and share of the CRC."""


def _share(stretch: RangeCrc, size: int) -> int:
    """CRCs are linear: a whole one is the XOR of these, over stretches that tile it."""
    start, length, crc = stretch
    return crc if start == _SCATTERED else int(crc32_combine(crc, 0, size - start - length))


def whole_crc(stretches: Iterable[RangeCrc], size: int) -> int:
    crc = 0
    for stretch in stretches:
        crc ^= _share(stretch, size)
    return crc


def _merged(stretches: Iterable[RangeCrc]) -> list[RangeCrc]:
    merged: list[RangeCrc] = []
    for start, length, crc in sorted(stretches):
        if merged and merged[-1][0] + merged[-1][1] == start:
            first, before, earlier = merged[-1]
            merged[-1] = (first, before + length, crc32_combine(earlier, crc, length))
        else:
            merged.append((start, length, crc))
    return merged


class ReadLog:
    """The stretches that one task has read."""

    def __init__(self, *, with_gaps: bool = True) -> None:
        self.with_gaps = with_gaps
        """Whether bytes that a request reads between its runs count too."""
        self._stretches: defaultdict[int, list[RangeCrc]] = defaultdict(list)
        self._sizes: dict[int, int] = {}
        self.opened: dict[object, tuple[Content, SourceEntry | None]] = {}
        """What the task has found in each enclosed file."""

    def add(self, entry: SourceEntry, stretch: RangeCrc) -> None:
        if entry.crc is not None:
            self._stretches[entry.number].append(stretch)
            self._sizes[entry.number] = entry.size

    def packed(self) -> str:
        numbers = array("q")
        for number, stretches in self._stretches.items():
            merged = _merged(stretches)
            if len(merged) > _MOST_STRETCHES:
                total = sum(length for _, length, _ in merged)
                merged = [(_SCATTERED, total, whole_crc(merged, self._sizes[number]))]
            for stretch in merged:
                numbers.extend((number, *stretch))
        for _, entry in self.opened.values():
            if entry is not None and entry.crc is not None:
                numbers.extend((-entry.number, entry.offset, entry.size, entry.crc))
        return base64.b64encode(numbers).decode()


class Coverage:
    """What all tasks together have read of each entry."""

    def __init__(self, logs: Iterable[str]) -> None:
        self._numbers: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self._found: dict[int, array[int]] = {}
        for log in logs:
            numbers = array("q", base64.b64decode(log))
            for index in range(0, len(numbers), 4):
                if (number := numbers[index]) < 0:
                    self._found[-number] = numbers[index + 1 : index + 4]
                else:
                    self._numbers[number].extend(numbers[index + 1 : index + 4])

    def found(self, files: Sequence[FileInfo]) -> dict[int, SourceEntry]:
        """The entries that no plan knew. Files are numbered from 1."""
        return {
            number: SourceEntry(
                number, files[(number >> FILE_SHIFT) - 1], f"at byte {at:,}", at, size, crc
            )
            for number, (at, size, crc) in self._found.items()
        }

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._numbers))

    def stretches(self, entry: SourceEntry) -> list[RangeCrc]:
        numbers = self._numbers.get(entry.number, ())
        return list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))

    def tile(self, entry: SourceEntry) -> tuple[int, list[tuple[int, int]]]:
        """Return the CRC's share that is known, and the (start, length) gaps still to read."""
        stretches = sorted(self.stretches(entry), key=lambda stretch: (stretch[0], -stretch[1]))
        if stretches and stretches[0][0] == _SCATTERED:
            # Their places are lost, so only a CRC that already matches shows that they tile.
            is_whole = sum(length for _, length, _ in stretches) == entry.size
            if is_whole and (crc := whole_crc(stretches, entry.size)) == entry.crc:
                return crc, []
            stretches = [stretch for stretch in stretches if stretch[0] != _SCATTERED]
        crc, position, gaps = 0, 0, []
        for stretch in [*stretches, (entry.size, 0, 0)]:
            if stretch[0] > position:
                gaps.append((position, stretch[0] - position))
            if stretch[0] >= position:
                crc, position = crc ^ _share(stretch, entry.size), stretch[0] + stretch[1]
        return crc, gaps
