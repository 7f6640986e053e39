"""Builds contents in the caller's memory, one at a time, and checks the CRCs of what it reads."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from shardmill_workers.errors import DamagedFileError
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import Buffer, Traits
from shardmill_workers.transfer.checksums import Coverage, RangeCrc, ReadLog, whole_crc
from shardmill_workers.transfer.content import (
    DAMAGED,
    Content,
    Derived,
    Note,
    Notes,
    Part,
    SourceEntry,
    Stored,
)
from shardmill_workers.transfer.entries import Sources
from shardmill_workers.transfer.lanes import Route, TaskResult, run_lanes
from shardmill_workers.transfer.outputs import Lane, LaneGroup, Output

_MOST_EXTRA_BYTES = 64 * KIB
"""What is read of an entry only to check its CRC. Padding is less."""


class _Kept(Content):
    """Another content, whose bytes are copied to `target` as they are made."""

    def __init__(self, content: Content, target: memoryview) -> None:
        self._content, self._target, self.size = content, target, content.size

    def _keep(self, start: int, inputs: list[Buffer], _notes: Notes) -> Buffer:
        self._target[start : start + len(inputs[0])] = inputs[0]
        return inputs[0]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        for part in self._content.parts(start, stop):
            yield Derived(part.length, [[part]], partial(self._keep, start))
            start += part.length


def _damaged(location: str, why: str) -> DamagedFileError:
    return DamagedFileError(
        f"{location} is damaged: {why}; copy it again, or use an earlier checkpoint"
    )


class MemoryReader:
    """An entry's CRC is checked by the read that completes it, alone or after earlier ones.

    With `completes_entries`, the first read of any part of an entry reads the rest too.
    """

    def __init__(self, sources: Sources, traits: Traits, *, completes_entries: bool) -> None:
        self._sources, self._route = sources, Route(traits, None, counts_gaps=False)
        self._completes_entries = completes_entries
        self._lock = threading.Lock()
        self._ranges: defaultdict[int, set[RangeCrc]] = defaultdict(set)
        self._bytes_read: Counter[int] = Counter()
        self._is_sound: dict[int, bool] = {}

    async def fill(self, target: memoryview, content: Content) -> list[Note]:
        """Return what was noticed on the way. Damage is raised."""
        result = await self._read([_Kept(content, target)])
        for kind, subject, *_ in result["notes"]:
            if kind == DAMAGED:
                raise _damaged(*subject.split("\0", 1))
        coverage = Coverage([result["read"]])
        entries = list(coverage.in_doubt(self._sources))
        with self._lock:
            due = [item for entry in entries for item in self._account(entry, coverage)]
        rest = [Stored(entry, *gap) for entry, _, gaps in due for gap in gaps]
        late = Coverage([(await self._read(rest))["read"]] if rest else [])
        for entry, known, _ in due:
            crc = known ^ whole_crc(late.ranges(entry), entry.size)
            self._is_sound[entry.number] = crc == entry.crc
        for entry in entries:
            if not self._is_sound.get(entry.number, True):
                raise _damaged(entry.file.location, f"its entry {entry.name} fails its CRC")
        return [(kind, name) for kind, name, *_ in result["notes"]]

    async def _read(self, contents: Sequence[Content]) -> TaskResult:
        output = Output("", contents)
        group = LaneGroup([Lane(0, 0, output.size)])
        return await run_lanes({0: output}, group, self._route, lambda *_, **__: None)

    def _account(
        self, entry: SourceEntry, coverage: Coverage
    ) -> Iterator[tuple[SourceEntry, int, list[tuple[int, int]]]]:
        """If its check is due: the entry, the known share of its CRC, and the gaps to read."""
        number, fresh = entry.number, coverage.ranges(entry)
        if sum(length for _, length, _ in fresh) >= entry.size:
            yield entry, *coverage.tile(entry)
        elif number not in self._is_sound:
            earlier = self._ranges[number]
            self._bytes_read[number] += sum(length for _, length, _ in set(fresh) - earlier)
            earlier.update(fresh)
            unread = entry.size - self._bytes_read[number]
            if self._completes_entries or unread <= _MOST_EXTRA_BYTES:
                log = ReadLog()
                for part in earlier:
                    if part[0] >= 0:  # scattered ones have lost their places
                        log.add(entry, part)
                yield entry, *Coverage([log.packed()]).tile(entry)
