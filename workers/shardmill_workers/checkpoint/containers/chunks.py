"""DCP's chunks: small torch files, end to end in a large one.

There are ranks times tensors of them, so the workers open them as they copy.
"""

import io
from array import array
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from zlib_ng.zlib_ng import crc32

from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import viewed
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.formats import zip_reader, zip_records
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.torch_pickle import Storage, View, as_view, read_tree
from shardmill_workers.formats.zip_reader import ZipEntry
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import Buffer, FileInfo
from shardmill_workers.transfer.content import (
    DAMAGED,
    PART_BYTES,
    Constant,
    Content,
    Derived,
    Enclosed,
    EntryRead,
    Late,
    Notes,
    Part,
    SourceEntry,
    Stored,
    Zeros,
    overlaps,
    value_of,
)

T = TypeVar("T")

_END_BYTES = zip_reader.TAIL_BYTES
"""At either end of a chunk: enough for all but its data."""
_TINY_BYTES = 16 * KIB
_MOST_LAYOUTS = 4096


class NumberedFile(NamedTuple):
    first_entry: int
    info: FileInfo

    def span(self, offset: int, length: int) -> SourceEntry:
        # No torch file is so short that two could share a number.
        return SourceEntry(self.first_entry + (offset >> 4), self.info, "", offset, length, None)


def _finished(work: Coroutine[Any, Any, T]) -> T:
    """Run a reader of zips whose bytes are all at hand, and which so never waits."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it waited")


def _open(head: Buffer, tail: Buffer, size: int) -> tuple[Any, dict[str, Storage], list[ZipEntry]]:
    def cut(offset: int, length: int) -> memoryview:
        if offset + length <= len(head):
            return memoryview(head)[offset : offset + length]
        if offset < size - len(tail):
            raise ValueError("it holds more than one tensor")
        return memoryview(tail)[offset - size + len(tail) :][:length]

    async def read(spans: Sequence[tuple[int, int]]) -> list[memoryview]:
        return [cut(*span) for span in spans]

    entries = _finished(zip_reader.read_entries(size, read, "it"))
    (pickled,) = (entry for entry in entries if entry.name.endswith("/data.pkl"))
    text = cut(pickled.offset, pickled.size)
    if pickled.crc and crc32(text) != pickled.crc:
        raise ValueError("its pickle fails its CRC")
    return *read_tree(io.BytesIO(text), "it"), entries


def _entry_of(stored: Storage, entries: Sequence[ZipEntry]) -> ZipEntry:
    found = [e for e in entries if e.name.partition("/")[2] == f"data/{stored.key}"]
    if not found or found[0].size < stored.size:
        raise ValueError(f"the data of its storage {stored.key} is missing or too short")
    return found[0]


def load_object(data: bytes, origin: str) -> Any:
    """What a chunk holds, as it was pickled, with its tensors' bytes at hand."""
    with blame_file(origin, "torch writes it"):
        try:
            tree, storages, entries = _open(data, data, len(data))
        except DamagedFileError as error:
            raise ValueError(error) from None
        for stored in storages.values():
            entry = _entry_of(stored, entries)
            stored.data = Constant(data[entry.offset : entry.offset + stored.size])
            if entry.crc and crc32(data[entry.offset : entry.offset + entry.size]) != entry.crc:
                raise ValueError("a tensor fails its CRC")
    return tree


class _Layout(NamedTuple):
    """What all chunks share that begin with these bytes and are of one length."""

    head: bytes
    view: View
    size: int
    has_crc: bool
    is_plain: bool
    """Whether its storage is just its elements, in order."""


_layouts: dict[tuple[int, int, DType], _Layout] = {}


@dataclass(slots=True, eq=False)
class _Chunk(Enclosed):
    span: SourceEntry
    dtype: DType
    size: int

    @property
    def key(self) -> object:
        return self.span.number, self.span.offset, self.span.size, self.size, self.dtype

    def _parse(self, head: Buffer, tail: Buffer) -> tuple[_Layout, int | None]:
        tree, _, entries = _open(head, tail, self.span.size)
        if (view := as_view(tree)) is None or (view.dtype, view.nbytes) != (self.dtype, self.size):
            raise ValueError("it is not the tensor that the metadata describes")
        entry, has_crc = _entry_of(view.storage, entries), any(entry.crc for entry in entries)
        if entry.offset > len(head) or entry.offset + entry.size < self.span.size - len(tail):
            raise ValueError("it holds more than one tensor")
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        is_plain = entry.size == self.size and view.is_contiguous
        layout = _Layout(bytes(head[: entry.offset]), view, entry.size, has_crc, is_plain)
        _layouts[self.span.size, self.size, self.dtype] = layout
        return layout, entry.crc if has_crc else None

    def _report(self, problem: object, notes: Notes) -> None:
        where = f"its chunk at byte {self.span.offset:,}"
        notes.add((DAMAGED, f"{self.span.file.location}\0{where} {problem}"))

    def _find(self, head: Buffer, tail: Buffer, notes: Notes) -> tuple[_Layout, int | None] | None:
        """The layout, and the CRC of the data. None, and a note, if it is damaged."""
        known = _layouts.get((self.span.size, self.size, self.dtype))
        if known and bytes(head[: len(known.head)]) == known.head:
            after = tail[len(known.head) + known.size - self.span.size :][:8]
            if after[:4] == zip_records.DESCRIPTOR_MAGIC:
                return known, int.from_bytes(after[4:], "little") if known.has_crc else None
        try:
            with blame_file("it", "torch writes it"):
                return self._parse(head, tail)
        except (DamagedFileError, UnsupportedError) as error:
            self._report(f"cannot be read ({str(error).partition('; ')[0]})", notes)
            return None

    def probes(self) -> list[EntryRead]:
        length = min(self.span.size, _END_BYTES)
        return [
            EntryRead(self.span, 0, length),
            EntryRead(self.span, self.span.size - length, length),
        ]

    def open(self, probes: Sequence[EntryRead], notes: Notes) -> tuple[Content, SourceEntry | None]:
        if (found := self._find(probes[0].data, probes[1].data, notes)) is None:
            return Zeros(self.size), None
        (head, view, size, _, _), crc = found
        span = self.span
        entry = SourceEntry(span.number + 1, span.file, "", span.offset + len(head), size, crc)
        return viewed(view, Stored(entry, 0, size)).content, entry

    def _unpack(self, start: int, stop: int, whole: Buffer, notes: Notes) -> Buffer:
        if (found := self._find(whole, whole, notes)) is None:
            return bytes(stop - start)
        (head, view, size, _, is_plain), crc = found
        data = memoryview(whole)[len(head) : len(head) + size]
        if crc is not None and crc32(data) != crc:
            self._report("fails its CRC", notes)
        if is_plain:
            return data[start:stop]
        content = viewed(view, Constant(bytes(data))).content
        return b"".join(value_of(part, notes) for part in content.parts(start, stop))

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        """A small chunk that is mostly wanted is read whole, and needs no request to open it."""
        length = self.span.size
        if length <= PART_BYTES + _TINY_BYTES and length <= 2 * (stop - start) + _TINY_BYTES:
            yield Derived(
                stop - start,
                [[EntryRead(self.span, 0, length)]],
                lambda inputs, notes: self._unpack(start, stop, inputs[0], notes),
            )
        else:
            for first in range(start, stop, PART_BYTES):
                yield Late(self, first, min(PART_BYTES, stop - first))


class Chunks(Content):
    """The data of some chunks, joined. Arrays keep a million of them small."""

    __slots__ = ("_bounds", "_dtype", "_files", "_places", "_spread", "size")

    def __init__(
        self,
        files: Sequence[NumberedFile],
        dtype: DType,
        places: "array[int]",
        bounds: "array[int]",
    ) -> None:
        """`places` has each one's file, offset and length; `bounds` where its data starts."""
        self._files, self._dtype, self._places, self._bounds = files, dtype, places, bounds
        self._spread, self.size = len(set(places[::3])), bounds[-1]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        bounds = self._bounds
        for index, first, last in overlaps(bounds, start, stop):
            file, offset, length = self._places[3 * index : 3 * index + 3]
            size = bounds[index + 1] - bounds[index]
            chunk = _Chunk(self._files[file].span(offset, length), self._dtype, size)
            yield from chunk.parts(first, last)

    @property
    def spread(self) -> int:
        return self._spread

    def spread_of(self, size: int) -> int:
        return min(self._spread, size * len(self._bounds) // max(self.size, 1) + 2)
