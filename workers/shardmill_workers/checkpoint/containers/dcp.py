"""Reads a `torch.distributed.checkpoint` folder, from its metadata alone."""

import asyncio
import hashlib
import marshal
import math
import re
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers import dcp_table
from shardmill_workers.checkpoint.containers.chunks import Chunks, NumberedFile, load_object
from shardmill_workers.checkpoint.containers.folder import (
    METADATA_FILE,
    Folder,
    MissingFilesError,
    blame_file,
    cut_short,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.tensor import Tensor, assemble, concatenate, zeros
from shardmill_workers.checkpoint.tensor.pickled import scalar_tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.formats import pickle_reader
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.formats.torch_pickle import Shape, as_shape, contiguous_strides
from shardmill_workers.sizes import GIB
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.transfer.content import Stored
from shardmill_workers.transfer.fetching import peek

MOST_METADATA_BYTES = 2 * GIB
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")

Path = tuple[str | int, ...]
NOTES = "shardmill"
"""An attribute of our outputs' metadata, for what torch's state dicts have no place for."""


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape
    place: Sequence[int]
    """A file's number, an offset and a length."""


class Item(NamedTuple):
    path: list[str | int] | None
    """Where it lay in the nested state dict, if that was recorded."""
    dtype: str | None
    """None for an object."""
    shape: Shape
    rows: bytes

    def boxes(self) -> Iterator[Box]:
        numbers, axes = tuple(array("q", self.rows)), len(self.shape)
        for at in range(0, len(numbers), 2 * axes + 3):
            row = numbers[at : at + 2 * axes + 3]
            yield Box(row[:axes], row[axes : 2 * axes], row[2 * axes :])


def _row_major_bounds(shape: Shape, boxes: Sequence[Box], width: int) -> "array[int] | None":
    """Where each box starts, if each is a stretch of the elements and they follow each other."""
    strides, bounds, end = contiguous_strides(shape), array("q", [0]), 0
    for offsets, sizes, _ in boxes:
        start = last = 0
        for offset, size, length, stride in zip(offsets, sizes, shape, strides, strict=True):
            if offset < 0 or size < 1 or offset + size > length:
                return None
            start, last = start + offset * stride, last + (offset + size - 1) * stride
        if start != end or last + 1 != (end := start + math.prod(sizes)):
            return None
        bounds.append(end * width)
    return bounds if end == math.prod(shape) else None


@dataclass
class Dcp:
    origin: str
    """The location of its metadata."""
    items: dict[str, Item]
    files: list[NumberedFile]
    elements: list[int]
    """In each file."""
    signature: str
    notes: dict[str, int]

    def tensor(self, key: str) -> Tensor:
        item = self.items[key]
        if (dtype := DTYPES.get(item.dtype or "")) is None:
            raise UnsupportedError(f"{self.origin}: {key} is of type {item.dtype!s:.80}")

        def chunks(boxes: Sequence[Box], bounds: "array[int]") -> Chunks:
            if any(box.place[2] < math.prod(box.sizes) * dtype.size for box in boxes):
                raise ValueError(f"a chunk of {key} is too short for its shape")
            return Chunks(
                self.files, dtype, array("q", [n for b in boxes for n in b.place]), bounds
            )

        with blame_file(self.origin, "torch writes it"):
            shape, boxes = as_shape(item.shape), list(item.boxes())
            if not math.prod(shape):
                return zeros(dtype, shape)
            if bounds := _row_major_bounds(shape, boxes, dtype.size):
                return Tensor(dtype, shape, chunks(boxes, bounds))
            pieces = []
            for box in boxes:
                size = math.prod(as_shape(box.sizes)) * dtype.size
                piece = Tensor(dtype, box.sizes, chunks([box], array("q", [0, size])))
                pieces.append((box.offsets, piece))
            try:
                return assemble(shape, pieces)
            except ValueError as error:
                raise ValueError(f"of the chunks of {key}, {error}") from None

    def sparse_vector(self, key: str) -> Tensor:
        """A vector whose chunks may leave gaps, which read as zeros, and overrun its end."""
        item, pieces, end = self.items[key], list[Tensor](), 0
        if (dtype := DTYPES.get(item.dtype or "")) is None or len(item.shape) != 1:
            raise UnsupportedError(f"{self.origin}: {key} is no vector of a known type")
        runs: list[list[Box]] = []
        for box in sorted(box for box in item.boxes() if box.sizes[0] > 0):
            if box.offsets[0] < end:
                raise DamagedFileError(f"{self.origin}: the chunks of {key} overlap")
            runs += [[]] if box.offsets[0] > end or not runs else []
            runs[-1].append(box)
            end = box.offsets[0] + box.sizes[0]
        end = 0
        for run in runs:
            gap = run[0].offsets[0] - end
            bounds = array("q", accumulate((b.sizes[0] * dtype.size for b in run), initial=0))
            places = array("q", [number for box in run for number in box.place])
            data = Chunks(self.files, dtype, places, bounds)
            pieces.append(zeros(dtype, (gap,)))
            pieces.append(Tensor(dtype, (data.size // dtype.size,), data))
            end += gap + pieces[-1].numel
        return concatenate(pieces)

    async def load(self, keys: Iterable[str]) -> dict[str, Any]:
        """Read objects, as they were pickled, and tensors of one element."""
        spans = {}
        for key in keys:
            with blame_file(self.origin, "torch writes it"):
                ((file, offset, length),) = (box.place for box in self.items[key].boxes())
            if length > pickle_reader.MOST_BYTES:
                raise pickle_reader.too_large(f"{self.origin}: {key}")
            spans[key] = self.files[file].span(offset, length)
        order = sorted(spans, key=lambda key: spans[key].number)
        contents = [Stored(spans[key], 0, spans[key].size) for key in order]
        found, alike = {}, dict[bytes, Any]()
        for key, data in zip(order, await peek(contents, pickle_reader.MOST_BYTES), strict=True):
            if data not in alike:
                alike[data] = load_object(data, f"{spans[key].file.location} (its {key})")
            found[key] = alike[data]
            if self.items[key].dtype is not None:
                tensor = scalar_tensor(found[key])
                if tensor is None or tensor.dtype.name != self.items[key].dtype:
                    raise DamagedFileError(f"{self.origin} does not describe its {key} rightly")
                found[key] = tensor.reshape(*self.items[key].shape)
        return {key: found[key] for key in spans}

    async def leaves(self) -> dict[Path, Any]:
        """Every tensor and object, by its path; by its key alone where none was recorded."""
        small = (key for key, item in self.items.items() if math.prod(item.shape) == 1)
        loaded = await self.load(small)
        return {(NOTES, key): note for key, note in self.notes.items()} | {
            tuple(item.path or [key]): loaded[key] if key in loaded else self.tensor(key)
            for key, item in self.items.items()
        }

    def ranks(self) -> list[dict[str, Any]]:
        """For `inspect`: what each rank wrote."""
        ranks: dict[int, dict[str, Any]] = {}
        for (_, file), elements in zip(self.files, self.elements, strict=True):
            name = locations.name(file.location)
            number = int(match[1]) if (match := _DATA_FILE.fullmatch(name)) else len(ranks)
            own = {"mp": 0, "dp": number, "file": name, "bytes": 0, "elements": 0, "padding": 0}
            rank = ranks.setdefault(number, own)
            rank["bytes"], rank["elements"] = rank["bytes"] + file.size, rank["elements"] + elements
        return [ranks[number] for number in sorted(ranks)]


def _tabulate(files: Sequence[FileInfo], pickles: list[memoryview]) -> Any:
    """Empties `pickles`, so that two processes do not hold them."""
    command = [sys.executable, "-I", "-S", dcp_table.__file__]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
        assert child.stdin is not None
        with suppress(BrokenPipeError):
            child.stdin.writelines([b"%d " % len(data) for data in pickles] + [b"\n", *pickles])
        pickles.clear()
        table, errors = child.communicate()
    if child.returncode == 0:
        return marshal.loads(table)
    said = errors.decode(errors="replace").splitlines()
    location = files[max(sum(map(str.isdigit, said)) - 1, 0)].location
    cause = said[-1] if child.returncode > 0 else "reading it takes more than any real one does"
    if cause == dcp_table.CUT_SHORT:
        raise cut_short(location)
    raise DamagedFileError(f"{location} is damaged ({cause}); copy or save it again")


def _natural(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"([0-9]{1,18})", name)]


def _metadata_names(folder: Folder) -> list[str]:
    """Without collectives, each rank that writes data writes its own."""
    if METADATA_FILE in folder.files or not any(map(_RANK_METADATA.fullmatch, folder.files)):
        return [METADATA_FILE]
    matches = (_RANK_METADATA.fullmatch(n) or _DATA_FILE.fullmatch(n) for n in folder.files)
    return sorted({f"__{match[1]}.metadata" for match in matches if match}, key=_natural)


async def read_dcp(folder: Folder, reader: Reader) -> Dcp:
    metadata = folder.require(_metadata_names(folder))
    origin = metadata[0].location
    if sum(file.size for file in metadata) > MOST_METADATA_BYTES:
        raise DamagedFileError(f"{origin} is over the limit of {MOST_METADATA_BYTES // GIB} GiB")
    for file in metadata:
        reader.reserve(file)
    pickles, digest = await map_bounded(storage.read, metadata, 16), hashlib.sha256()
    for number in range(len(pickles)):  # a variable would keep the last one in memory
        digest.update(pickles[number])
    files, items, has_ids, notes = await asyncio.to_thread(_tabulate, metadata, pickles)
    if outside := [name for name in files if "/" in name or not locations.is_safe_relative(name)]:
        raise DamagedFileError(f"{origin} names a file outside its folder: {outside[0]!r:.200}")
    if missing := sorted((name for name in files if name not in folder.files), key=_natural):
        raise MissingFilesError(folder.location, missing)
    # In the order of the ranks, which is that of a tensor's chunks.
    numbers = {name: reader.reserve(folder.files[name]) for name in sorted(files, key=_natural)}
    for name, (_, end, _) in files.items():
        if folder.files[name].size < end:
            raise cut_short(folder.files[name].location)
        if not has_ids:  # then every save of a run has the same metadata
            digest.update(repr(folder.files[name]).encode(errors="replace"))
    return Dcp(
        origin,
        {key: Item(*item) for key, item in items.items()},
        [NumberedFile(numbers[name], folder.files[name]) for name in files],
        [elements for _, _, elements in files.values()],
        digest.hexdigest(),
        notes,
    )
