"""Opens torch files by their metadata alone: each tensor becomes a recipe over byte ranges."""

import io
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zlib_ng.zlib_ng import crc32

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, NotReadyError, UnsupportedError
from shardmill_workers.formats import pickle_reader, torch_legacy, zip_reader, zip_records
from shardmill_workers.formats.torch_pickle import Storage, View, as_view, read_tree
from shardmill_workers.formats.zip_reader import ReadSpans, ZipEntry
from shardmill_workers.sizes import GIB, KIB
from shardmill_workers.storage import ByteRange, FileInfo, locations
from shardmill_workers.transfer.content import (
    FILE_SHIFT,
    Constant,
    Content,
    Slice,
    SourceEntry,
    Stored,
    Zeros,
)
from shardmill_workers.transfer.entries import EntryLayout, EntryTable, Sources

FILES_AT_ONCE = 32
_HEAD_BYTES = 16 * KIB
_SCALAR_BYTES = 8
_MOST_SCALARS = 65_536
_MOST_REPEATED_BYTES = 4 * GIB
_SHARED_PICKLES = 8
_DEVICE = re.compile(rb"X[\5-\7]\0\0\0(?:cuda|[hnx]pu):[0-9]{1,2}")
"""In a pickle: all that the ranks of a node usually differ in, and of no meaning here."""


def viewed(view: View, stored: Content) -> Tensor:
    """The tensor that is this view of a storage."""
    width = view.dtype.size
    if view.span * width != stored.size:
        stored = Slice(stored, view.offset * width, view.span * width)
    if view.is_contiguous:
        return Tensor(view.dtype, view.shape, stored)
    return Tensor(view.dtype, (view.span,), stored).as_strided(view.shape, view.strides)


@dataclass
class TorchFile:
    info: FileInfo
    tree: Any
    saved_as: str
    """The name, without its extension, that the file had when torch wrote it."""
    entries: EntryTable
    indices: dict[str, int]
    """Of its entries, by storage key."""
    storages: dict[str, Storage]
    scalars: dict[str, Constant]
    signature: str
    """Changes with the content, and where there are CRCs, with nothing else."""

    @classmethod
    def unsaved(cls, name: str, tree: Any) -> "TorchFile":
        """Stands for a file that exists only as its tree."""
        info = FileInfo(name, 0, "")
        entries = EntryTable(info, 0, "", EntryLayout((), (), ()), array("I"))
        return cls(info, tree, "", entries, {}, {}, {}, "")

    @property
    def has_crcs(self) -> bool:
        return self.entries.crcs is not None

    @property
    def location(self) -> str:
        return self.info.location

    @property
    def name(self) -> str:
        return locations.name(self.info.location)

    def index_of(self, stored: Storage) -> int:
        index = self.indices.get(stored.key)
        if index is None or self.entries.layout.sizes[index] < stored.size:
            raise ValueError(f"the data of its storage {stored.key} is missing or too short")
        return index

    def content(self, stored: Storage) -> Content:
        if not stored.count:
            return Zeros(0)
        entry = self.entries[self.index_of(stored)]
        return self.scalars.get(stored.key) or Stored(entry, 0, stored.size)

    def tensor(self, value: Any) -> Tensor | None:
        """Return None for what is not a tensor."""
        view = as_view(value)
        if view is None:
            return None
        if view.nbytes > max(view.storage.size, _MOST_REPEATED_BYTES):
            raise UnsupportedError(
                f"{self.location} has a tensor of over 4 GiB that only repeats a smaller one; "
                "save it with .contiguous()"
            )
        return viewed(view, self.content(view.storage))

    def required_tensor(self, value: Any) -> Tensor:
        tensor = self.tensor(value)
        if tensor is None:
            raise ValueError("something else stands where a tensor belongs")
        return tensor


async def _span_reader(file: FileInfo, size: int) -> ReadSpans:
    """Read both ends at once: most files then need no further request."""
    tail = max(0, size - zip_reader.TAIL_BYTES)
    ends = [(0, size)] if tail <= _HEAD_BYTES else [(0, _HEAD_BYTES), (tail, size - tail)]

    async def read_afresh(spans: Sequence[tuple[int, int]]) -> list[memoryview]:
        return await storage.read_ranges([ByteRange(file, at, n) for at, n in spans])

    held = list(zip(ends, await read_afresh(ends), strict=True))

    def find(offset: int, length: int) -> memoryview | None:
        for (start, count), data in held:
            if start <= offset and offset + length <= start + count:
                return data[offset - start : offset - start + length]
        return None

    async def read(spans: Sequence[tuple[int, int]]) -> list[memoryview]:
        found = [find(*span) for span in spans]
        missing = [span for span, data in zip(spans, found, strict=True) if data is None]
        fresh = iter(await read_afresh(missing))
        return [next(fresh) if data is None else data for data in found]

    return read


def explain_foreign(location: str, start: bytes, kind: str = "torch") -> DamagedFileError:
    if start.startswith(b"version https://git-lfs"):
        return DamagedFileError(
            f"{location} is a Git LFS pointer, not the data; run `git lfs pull`"
        )
    return DamagedFileError(
        f"{location} is not a {kind} file, or its start is damaged; copy or save it again"
    )


class Reader:
    """Opens the files of one job, and numbers their entries."""

    def __init__(self, *, is_thorough: bool = False) -> None:
        """`is_thorough` also checks the parts of a zip that no conversion needs."""
        self.opened: list[FileInfo] = []
        self._tables: dict[int, EntryTable] = {}
        self._layouts: dict[EntryLayout, tuple[EntryLayout, dict[str, int]]] = {}
        self._is_thorough = is_thorough
        self._trees: dict[bytes, tuple[Any, dict[str, Storage]]] = {}

    def reserve(self, file: FileInfo) -> int:
        """A file's first entry number. Taken before any wait, so that the order is fixed."""
        self.opened.append(file)
        return len(self.opened) << FILE_SHIFT

    @property
    def sources(self) -> Sources:
        return Sources(self.opened, self._tables)

    def whole_file(self, file: FileInfo) -> Stored:
        """Any file, as it is."""
        return Stored(SourceEntry(self.reserve(file), file, "", 0, file.size, None), 0, file.size)

    async def open_all(
        self, files: Sequence[FileInfo], *, scalars: bool = False, shares_tree: bool = False
    ) -> list[TorchFile]:
        async def open_one(item: tuple[FileInfo, int]) -> TorchFile:
            return await self.open(item[0], first=item[1], scalars=scalars, shares_tree=shares_tree)

        numbered = [(file, self.reserve(file)) for file in files]
        return await map_bounded(open_one, numbered, FILES_AT_ONCE)

    async def open(
        self,
        file: FileInfo,
        *,
        first: int | None = None,
        scalars: bool = False,
        shares_tree: bool = False,
    ) -> TorchFile:
        """With `scalars`, tensors of one element are read at once. With `shares_tree`, files with
        equal pickles get the same tree, which must then not be written out.
        """
        first = first or self.reserve(file)
        if not (size := file.size):
            raise NotReadyError(f"{file.location} is empty; copy or save it again")
        read = await _span_reader(file, size)
        start = bytes((await read([(0, min(size, 64))]))[0])
        with blame_file(file.location):
            if start.startswith(zip_records.LOCAL_MAGIC):
                found = await zip_reader.read_entries(
                    size, read, file.location, read_headers=self._is_thorough
                )
                saved_as, tree, storages, data = await self._read_zip(
                    file, found, read, shares_tree
                )
            elif torch_legacy.is_legacy(start):
                tree, storages, data = await torch_legacy.read_legacy(size, read, file.location)
                saved_as, found = "", list(data.values())
            else:
                raise explain_foreign(file.location, start)
            has_crcs = any(entry.crc for entry in found)
            # Stage 3 saves an empty storage for every parameter, on every rank.
            data = {key: entry for key, entry in data.items() if entry.size}
            layout, indices = self._shared_layout(data)
            crcs = array("I", (entry.crc for entry in data.values())) if has_crcs else None
            entries = self._tables[first] = EntryTable(
                file, first, f"{saved_as}/data/", layout, crcs
            )
            signature = repr([(e.size, e.crc) for e in found]) if has_crcs else repr(file)
            small = await _read_scalars(entries, read) if scalars else {}
            opened = TorchFile(file, tree, saved_as, entries, indices, storages, small, signature)
            if not shares_tree:
                for stored in storages.values():
                    stored.data = opened.content(stored)
        return opened

    def _shared_layout(self, data: dict[str, ZipEntry]) -> tuple[EntryLayout, dict[str, int]]:
        offsets, sizes = (e.offset for e in data.values()), (e.size for e in data.values())
        layout = EntryLayout(tuple(data), tuple(offsets), tuple(sizes))
        if layout not in self._layouts:
            self._layouts[layout] = layout, {key: index for index, key in enumerate(data)}
        return self._layouts[layout]

    async def _read_zip(
        self, file: FileInfo, found: list[ZipEntry], read: ReadSpans, shares_tree: bool
    ) -> tuple[str, Any, dict[str, Storage], dict[str, ZipEntry]]:
        by_name = {entry.name.partition("/")[2]: entry for entry in found}
        pickled = by_name["data.pkl"]
        if pickled.size > pickle_reader.MOST_BYTES:
            raise pickle_reader.too_large(file.location)
        if "byteorder" in by_name and by_name["byteorder"].size == len("big"):
            raise UnsupportedError(f"{file.location} is big-endian, which is not supported")
        others = (e for name, e in by_name.items() if not name.startswith("data") and e.size < KIB)
        wrongly_empty = (entry for entry in found if entry.crc and not entry.size)
        checked = [pickled, *((*others, *wrongly_empty) if self._is_thorough else ())]
        text, *_ = blocks = [bytes(b) for b in await read([(e.offset, e.size) for e in checked])]
        if any(entry.crc for entry in found):
            for entry, block in zip(checked, blocks, strict=True):
                _require_crc(SourceEntry(0, file, entry.name, 0, entry.size, entry.crc), block)
        key = _DEVICE.sub(b"", text) if shares_tree else b""
        parsed = self._trees.get(key)
        if parsed is None:
            parsed = read_tree(io.BytesIO(text), file.location)
            if key and len(self._trees) < _SHARED_PICKLES:
                self._trees[key] = parsed
        data = {name[5:]: entry for name, entry in by_name.items() if name.startswith("data/")}
        return pickled.name.partition("/")[0], *parsed, data


def _require_crc(entry: SourceEntry, data: bytes) -> None:
    if entry.crc is not None and crc32(data) != entry.crc:
        raise DamagedFileError(
            f"{entry.file.location} is damaged: its entry {entry.name} fails its CRC; "
            "copy it again, or use an earlier checkpoint"
        )


async def _read_scalars(entries: EntryTable, read: ReadSpans) -> dict[str, Constant]:
    keys, _, sizes = entries.layout
    indices = [index for index, size in enumerate(sizes) if 0 < size <= _SCALAR_BYTES]
    small = [(keys[index], entries[index]) for index in indices[:_MOST_SCALARS]]
    blocks = await read([(entry.offset, entry.size) for _, entry in small])
    scalars = {key: Constant(bytes(data)) for (key, _), data in zip(small, blocks, strict=True)}
    for key, entry in small:
        _require_crc(entry, scalars[key].data)
    return scalars
