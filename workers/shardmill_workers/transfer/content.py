"""Recipes for byte strings. A recipe is a small rule, expanded into parts only in the workers."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from shardmill_workers.sizes import MIB
from shardmill_workers.storage import Buffer, FileInfo

PART_BYTES = MIB
"""No part is much larger, so that work can be cut anywhere and stays in the CPU's cache."""

FILE_SHIFT = 40
"""An entry's number is its file's, shifted by this, plus one that grows with its offset."""
DAMAGED = "damaged"
"""The kind of a note whose name is a file's location, a NUL, and what is wrong with it."""

Note = tuple[str, str]
"""A kind of finding, and the name that it concerns."""


class Notes(dict[Note, tuple[float, ...]]):
    """What was noticed on the way, with the largest of any figures that came with it."""

    def add(self, note: Note, *figures: float) -> None:
        self[note] = tuple(map(max, figures, self.get(note, figures)))


Place = tuple[int, int]
"""Orders reads as they lie in the source: an entry's number, and an offset in it."""


class SourceEntry(NamedTuple):
    """A stretch of a source file that one CRC covers."""

    number: int
    """Unique in a job, and in the order of files and offsets."""
    file: FileInfo
    name: str
    offset: int
    size: int
    crc: int | None


class EntryRead:
    """A part that is read from an entry. Fetching fills in `data` and `crc`."""

    __slots__ = ("crc", "data", "entry", "length", "start")
    data: memoryview
    crc: int

    def __init__(self, entry: SourceEntry, start: int, length: int) -> None:
        self.entry = entry
        self.start = start
        self.length = length

    @property
    def place(self) -> Place:
        return self.entry.number, self.start


@dataclass(slots=True, eq=False)
class GatherRead:
    """A part that is cut from the same short stretch of many stripes, joined.

    Fetching reads all neighbouring ones as one table, so that tiny pieces cost no step each.
    """

    stripes: Sequence["Content"]
    offset: int
    piece: int
    start: int
    length: int
    place: Place
    data: memoryview = field(init=False)
    crc: int = field(init=False)


@dataclass(slots=True, eq=False)
class ScatterGroup:
    """Neighbouring contents side by side, as a table whose row i holds piece i of each."""

    number: int
    contents: Sequence["Content"]
    pieces: Sequence[int]


@dataclass(slots=True, eq=False)
class ScatterRead:
    """A part of a row of a group. Fetching makes neighbouring rows together."""

    group: ScatterGroup
    index: int
    start: int
    length: int
    data: memoryview = field(init=False)
    crc: int = field(init=False)

    @property
    def place(self) -> Place:
        return self.group.contents[0].place(0)


@dataclass(slots=True, eq=False)
class Late:
    """A part of a content whose place is known only once the file around it has been opened."""

    source: "Enclosed"
    start: int
    length: int
    data: memoryview = field(init=False)
    crc: int = field(init=False)

    @property
    def place(self) -> Place:
        return self.source.span.number, self.start


class Derived:
    """A part that is computed from others, or from nothing."""

    __slots__ = ("compute", "inputs", "length")

    def __init__(
        self,
        length: int,
        inputs: Sequence[Sequence["Part"]],
        compute: Callable[[list[Buffer], Notes], Buffer],
    ) -> None:
        self.length = length
        self.inputs = inputs
        self.compute = compute


Read = EntryRead | GatherRead | ScatterRead | Late
Part = Read | Derived


def reads_of(part: Part) -> list[Read]:
    if not isinstance(part, Derived):
        return [part]
    reads: list[Read] = []
    for parts in part.inputs:
        for inner in parts:
            if isinstance(inner, Derived):
                reads += reads_of(inner)
            else:
                reads.append(inner)
    return reads


def value_of(part: Part, notes: Notes) -> Buffer:
    """The bytes of a part whose reads have been fetched."""
    if not isinstance(part, Derived):
        return part.data
    inputs = ([value_of(inner, notes) for inner in parts] for parts in part.inputs)
    return part.compute([b[0] if len(b) == 1 else b"".join(b) for b in inputs], notes)


class Content(ABC):
    __slots__ = ()
    size: int

    @abstractmethod
    def parts(self, start: int, stop: int) -> Iterator[Part]:
        """Yield non-empty parts that make up these bytes, in order."""

    def place(self, offset: int) -> Place:
        """Where the byte at `offset` is read from."""
        parts = self.parts(offset, min(offset + 1, self.size))
        return next((read.place for part in parts for read in reads_of(part)), (-1, 0))

    @property
    def spread(self) -> int:
        """Over how many files its bytes are striped."""
        return 1

    @property
    def grain(self) -> int:
        """Asked for less than this at a time, it would read in smaller runs than it needs to."""
        return 0

    def spread_of(self, size: int) -> int:
        """The most that a stretch of this size is spread."""
        return self.spread


class Enclosed(ABC):
    """Bytes inside a small file that lies in a larger one, which only a worker opens."""

    __slots__ = ()
    span: SourceEntry

    @property
    @abstractmethod
    def key(self) -> object:
        """Equal for two that stand for the same bytes."""

    @abstractmethod
    def probes(self) -> list[EntryRead]:
        """What `open` needs."""

    @abstractmethod
    def open(self, probes: Sequence[EntryRead], notes: Notes) -> tuple[Content, SourceEntry | None]:
        """The bytes, and the entry that holds them."""


def _steps(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((first, min(PART_BYTES, stop - first)) for first in range(start, stop, PART_BYTES))


def _ready(data: Buffer) -> Derived:
    return Derived(len(data), (), lambda _inputs, _notes: data)


@dataclass(slots=True, eq=False)
class Stored(Content):
    entry: SourceEntry
    offset: int
    size: int

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        for first in range(start, stop, PART_BYTES):
            yield EntryRead(self.entry, self.offset + first, min(PART_BYTES, stop - first))


class Constant(Content):
    __slots__ = ("data", "size")

    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        return (_ready(self.data[first : first + length]) for first, length in _steps(start, stop))


@dataclass(slots=True, eq=False)
class Zeros(Content):
    size: int

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        return (_ready(bytes(length)) for _, length in _steps(start, stop))


@dataclass(slots=True, eq=False)
class Slice(Content):
    """A stretch of another content, filled with zeros where it passes the end."""

    whole: Content
    offset: int
    size: int

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        real = max(start, min(stop, self.whole.size - self.offset))
        if start < real:
            yield from self.whole.parts(self.offset + start, self.offset + real)
        if real < stop:
            yield from Zeros(stop - real).parts(0, stop - real)

    @property
    def spread(self) -> int:
        return self.whole.spread_of(self.size)

    @property
    def grain(self) -> int:
        return self.whole.grain


def overlaps(bounds: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For pieces that begin at `bounds`: each one's index, and its own range within these bytes."""
    index = bisect_right(bounds, start) - 1
    while start < stop:
        begin, end = bounds[index], min(bounds[index + 1], stop)
        if start < end:
            yield index, start - begin, end - begin
        index, start = index + 1, end


class Joined(Content):
    __slots__ = ("_bounds", "_grain", "_pieces", "_spread", "size")

    def __init__(self, pieces: Iterable[Content]) -> None:
        self._pieces = list(pieces)
        self._bounds = list(accumulate((piece.size for piece in self._pieces), initial=0))
        self._spread = max((piece.spread for piece in self._pieces), default=1)
        self._grain = max((piece.grain for piece in self._pieces), default=0)
        self.size = self._bounds[-1]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        for index, first, last in overlaps(self._bounds, start, stop):
            yield from self._pieces[index].parts(first, last)

    @property
    def spread(self) -> int:
        return self._spread

    @property
    def grain(self) -> int:
        return self._grain
