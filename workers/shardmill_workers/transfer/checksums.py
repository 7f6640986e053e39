"""Combines the CRCs of ranges that tasks read into the CRCs of whole entries."""

import base64
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import sub
from typing import NamedTuple

from zlib_ng.zlib_ng import compress, crc32_combine, decompress

from shardmill_workers.transfer.content import FILE_SHIFT, Content, SourceEntry, Stored
from shardmill_workers.transfer.entries import Sources, WholeEntries

RangeCrc = tuple[int, int, int]
"""A start, a length and a CRC."""

_MOST_RANGES = 256
_SCATTERED = -1
"""In place of a start: many ranges, folded into their total length and share of the CRC."""
_SOUND = -2
"""In place of a start: a count of entries, from this one on, that were read whole and are sound."""


def _share(part: RangeCrc, size: int) -> int:
    """CRCs are linear: a whole one is the XOR of these, over ranges that tile it."""
    start, length, crc = part
    return crc if start == _SCATTERED else int(crc32_combine(crc, 0, size - start - length))


def whole_crc(ranges: Iterable[RangeCrc], size: int) -> int:
    crc = 0
    for part in ranges:
        crc ^= _share(part, size)
    return crc


def _merged(ranges: Iterable[RangeCrc]) -> list[RangeCrc]:
    merged: list[RangeCrc] = []
    for start, length, crc in sorted(ranges):
        if merged and merged[-1][0] + merged[-1][1] == start:
            first, before, earlier = merged[-1]
            merged[-1] = (first, before + length, crc32_combine(earlier, crc, length))
        else:
            merged.append((start, length, crc))
    return merged


def _united(spans: Iterable[tuple[int, int]]) -> "array[int]":
    """The starts and stops, in turn, of the numbers that any span holds."""
    bounds = array("q")
    for start, stop in sorted(spans):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], stop)
        else:
            bounds.extend((start, stop))
    return bounds


class ReadLog:
    """What one task has read. An entry that it can vouch for alone leaves almost no trace."""

    def __init__(self, *, with_gaps: bool = True) -> None:
        self.with_gaps = with_gaps
        """Whether bytes that a request reads between its runs count too."""
        self._ranges: dict[int, list[RangeCrc]] = {}
        """By entry: the whole as it should be, and then what was read."""
        self._sound = array("q")
        self.opened: dict[object, tuple[Content, SourceEntry | None]] = {}
        """What the task has found in each enclosed file."""

    def add(self, entry: SourceEntry, part: RangeCrc) -> None:
        if entry.crc is None:
            return
        ranges = self._ranges.setdefault(entry.number, [(0, entry.size, entry.crc)])
        start, length, crc = ranges[-1]
        if len(ranges) > 1 and start + length == part[0]:
            ranges[-1] = (start, length + part[1], crc32_combine(crc, part[2], part[1]))
        else:
            ranges.append(part)
        if len(ranges) == 2 and ranges[0] == ranges[1]:
            del self._ranges[entry.number]
            self._sound.append(entry.number)

    def packed(self) -> str:
        numbers, sound = array("q"), _united((number, number + 1) for number in self._sound)
        for start, stop in zip(sound[::2], sound[1::2], strict=True):
            numbers.extend((start, _SOUND, stop - start, 0))
        for number, ((_, size, _), *ranges) in self._ranges.items():
            merged = _merged(ranges)
            if len(merged) > _MOST_RANGES:
                total = sum(length for _, length, _ in merged)
                merged = [(_SCATTERED, total, whole_crc(merged, size))]
            for part in merged:
                numbers.extend((number, *part))
        for _, entry in self.opened.values():
            if entry is not None and entry.crc is not None and entry.number in self._ranges:
                numbers.extend((-entry.number, entry.offset, entry.size, entry.crc))
        # As steps, the numbers repeat from rank to rank, and so shrink to nothing.
        numbers[::4] = array("q", map(sub, numbers[::4], [0, *numbers[::4]]))
        return base64.b64encode(compress(numbers, 1)).decode()


class Audit(NamedTuple):
    damaged: list[SourceEntry]
    unread: list[Content]
    """What must still be read, before the other entries can be judged."""
    begun: dict[int, tuple[SourceEntry, int]]
    """Those of which some was read, with the share of their CRC that is known."""


class Coverage:
    """What all tasks together have read of each entry."""

    def __init__(self, logs: Iterable[str]) -> None:
        self._numbers: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
        self._found: dict[int, array[int]] = {}
        """The entries that no plan knew."""
        sound = []
        for log in logs:
            numbers = array("q", decompress(base64.b64decode(log)))
            for index, number in zip(
                range(0, len(numbers), 4), accumulate(numbers[::4]), strict=True
            ):
                if number < 0:
                    self._found[-number] = numbers[index + 1 : index + 4]
                elif numbers[index + 1] == _SOUND:
                    sound.append((number, number + numbers[index + 2]))
                else:
                    self._numbers[number].extend(numbers[index + 1 : index + 4])
        self._sound = _united(sound)

    def _is_sound(self, number: int) -> bool:
        return bisect_right(self._sound, number) % 2 == 1

    def _entry(self, number: int, sources: Sources) -> SourceEntry:
        if number not in self._found:
            return sources.entry(number)
        file, (at, size, crc) = sources.files[(number >> FILE_SHIFT) - 1], self._found[number]
        return SourceEntry(number, file, f"at byte {at:,}", at, size, crc)

    def in_doubt(self, sources: Sources) -> Iterator[SourceEntry]:
        """The entries that some task read and could not vouch for."""
        return (self._entry(number, sources) for number in sorted(self._numbers))

    def ranges(self, entry: SourceEntry) -> list[RangeCrc]:
        numbers = self._numbers.get(entry.number, ())
        ranges = list(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))
        if entry.crc is not None and self._is_sound(entry.number):
            ranges.append((0, entry.size, entry.crc))
        return ranges

    def tile(self, entry: SourceEntry) -> tuple[int, list[tuple[int, int]]]:
        """Return the CRC's share that is known, and the (start, length) gaps still to read."""
        ranges = sorted(self.ranges(entry), key=lambda part: (part[0], -part[1]))
        if ranges and ranges[0][0] == _SCATTERED:
            # Their places are lost, so only a CRC that already matches shows that they tile.
            is_whole = sum(length for _, length, _ in ranges) == entry.size
            if is_whole and (crc := whole_crc(ranges, entry.size)) == entry.crc:
                return crc, []
            ranges = [part for part in ranges if part[0] != _SCATTERED]
        crc, position, gaps = 0, 0, []
        for part in [*ranges, (entry.size, 0, 0)]:
            if part[0] > position:
                gaps.append((position, part[0] - position))
            if part[0] >= position:
                crc, position = crc ^ _share(part, entry.size), part[0] + part[1]
        return crc, gaps

    def audit(self, sources: Sources, only_those_read: bool) -> Audit:
        audit = Audit([], [], {})
        for entry in self.in_doubt(sources):
            known, gaps = self.tile(entry)
            if gaps:
                audit.begun[entry.number] = entry, known
                audit.unread.extend(Stored(entry, *gap) for gap in gaps)
            elif known != entry.crc:
                audit.damaged.append(entry)
        for table in () if only_those_read else sources.tables.values():
            numbers = range(table.first, table.first + len(table.crcs or ()))
            untouched = [
                n - table.first for n in numbers if not (n in self._numbers or self._is_sound(n))
            ]
            audit.unread.extend([WholeEntries(table, untouched)] if untouched else [])
        return audit

    def damaged_after(self, audit: Audit, sources: Sources) -> list[SourceEntry]:
        """All the damaged entries, if these logs are of reading what the audit left unread."""
        others = ((sources.entry(n), 0) for n in self._numbers if n not in audit.begun)
        late = [
            entry
            for entry, known in (*audit.begun.values(), *others)
            if known ^ whole_crc(self.ranges(entry), entry.size) != entry.crc
        ]
        return sorted(audit.damaged + late, key=lambda entry: entry.number)
