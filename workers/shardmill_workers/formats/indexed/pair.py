"""Reads one `.bin` and `.idx` pair, whichever program wrote it."""

from dataclasses import dataclass

import numpy as np

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, StorageError, UnsupportedError
from shardmill_workers.formats.indexed.layout import (
    CODES,
    HEADER,
    Dialect,
    IndexLayout,
    Integers,
    parse_header,
)
from shardmill_workers.storage import ByteRange, FileInfo

_PROBE_ENTRIES = 1 << 14
_FLOAT_WIDTHS = {6: (8,), 7: (4, 8)}
# Read as an integer, every float32 above 3e-29 is beyond this, and no vocabulary is.
_LEAST_FLOAT_BITS = 1 << 28


@dataclass(frozen=True)
class Pair:
    """Plain data. Every read checks the part of the index that it touches."""

    data: FileInfo
    index: FileInfo
    layout: IndexLayout
    dtype: str

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def sequences(self) -> int:
        return self.layout.sequences

    @property
    def documents(self) -> int:
        return max(self.layout.boundaries - 1, 0)

    @property
    def texts(self) -> int:
        """The documents as readers see them: an index that marks none has one for each sequence."""
        return self.documents or self.sequences

    @property
    def tokens(self) -> int:
        return self.data.size // self.width

    async def read_tokens(self, start: int, stop: int) -> Integers:
        data = await storage.read(self.data, start * self.width, (stop - start) * self.width)
        return np.frombuffer(data, self.dtype)

    async def read_starts(self, start: int, stop: int) -> Integers:
        """The token at which each of these sequences starts, then that at which the last ends."""
        sizes, offsets = await _read_entries(self.index, self.layout, start, stop)
        if stop == self.sequences:
            offsets = np.append(offsets, self.data.size)
        if start == 0 and offsets[0] != 0:
            raise self._mismatch(f"its first sequence starts at byte {offsets[0]:,}")
        wrong = np.diff(offsets) != sizes.astype(np.int64) * self.width
        wrong |= (sizes < 0) | (offsets[:-1] < 0) | (offsets[1:] > self.data.size)
        if wrong.any():
            at = int(wrong.argmax())
            raise self._mismatch(
                f"sequence {start + at:,} has {sizes[at]:,} tokens of {self.dtype}, but lies "
                f"between bytes {offsets[at]:,} and {offsets[at + 1]:,} of {self.data.size:,}"
            )
        return offsets // self.width

    async def read_boundaries(self, start: int, stop: int) -> Integers:
        """The first sequence of each of these documents, then the one after the last."""
        if not self.layout.boundaries:
            return np.zeros(1, np.int64)
        data = await storage.read(
            self.index, self.layout.boundary_at(start), 8 * (stop - start + 1)
        )
        boundaries = np.frombuffer(data, "<i8")
        if (np.diff(boundaries, prepend=0, append=self.sequences) < 0).any():
            raise DamagedFileError(
                f"{self.index.location} is damaged: the boundaries of documents {start:,} to "
                f"{stop:,} do not rise from 0 to {self.sequences:,}; copy it again"
            )
        return boundaries

    def _mismatch(self, detail: str) -> DamagedFileError:
        return _mismatch(self.index, self.data, detail)


async def open_pair(prefix: str, dialect: Dialect | None = None) -> Pair:
    """Open `prefix.bin` and `prefix.idx`. Without `dialect`, they must hold token ids."""
    index, data = await storage.stat(f"{prefix}.idx"), await storage.stat(f"{prefix}.bin")
    if index is None or data is None:
        missing = f"{prefix}.{'bin' if index else 'idx'}"
        raise StorageError(f"{missing} does not exist; a dataset needs both its .bin and its .idx")
    layout = await read_layout(index)
    pair = Pair(data, index, layout, await _find_dtype(index, data, layout, dialect))
    if dialect is None and pair.dtype == "uint32":
        await _refuse_float32(pair)
    await pair.read_starts(0, min(pair.sequences, _PROBE_ENTRIES))
    return pair


async def read_layout(index: FileInfo) -> IndexLayout:
    header = await storage.read(index, 0, min(index.size, HEADER.size)) if index.size else b""
    return parse_header(bytes(header), index.location, index.size)


async def _read_entries(
    index: FileInfo, layout: IndexLayout, start: int, stop: int
) -> tuple[Integers, Integers]:
    """The sizes of these sequences; their offsets, and the next one's if there is one."""
    if start == layout.sequences:
        return np.empty(0, np.int32), np.empty(0, np.int64)
    ranges = [
        ByteRange(index, layout.size_at(start), 4 * (stop - start)),
        ByteRange(index, layout.offset_at(start), 8 * (min(stop + 1, layout.sequences) - start)),
    ]
    sizes, offsets = await storage.read_ranges(ranges)
    return np.frombuffer(sizes, "<i4"), np.frombuffer(offsets, "<i8")


async def _width_by_offsets(index: FileInfo, layout: IndexLayout) -> float | None:
    """The bytes of a token, if a sequence other than the last has any."""
    for start in range(0, layout.sequences - 1, _PROBE_ENTRIES):
        stop = min(start + _PROBE_ENTRIES, layout.sequences - 1)
        sizes, offsets = await _read_entries(index, layout, start, stop)
        for at in np.flatnonzero(sizes)[:1]:
            return (int(offsets[at + 1]) - int(offsets[at])) / int(sizes[at])
    return None


async def _find_dtype(
    index: FileInfo, data: FileInfo, layout: IndexLayout, dialect: Dialect | None
) -> str:
    """Programs disagree on the codes 6 to 8, so the width of a token decides."""
    candidates = {
        np.dtype(name).itemsize: name
        for codes in ([CODES[dialect]] if dialect else CODES.values())
        for name, code in codes.items()
        if code == layout.code
    }
    sizes, offsets = await _read_entries(
        index, layout, max(layout.sequences - 1, 0), layout.sequences
    )
    last_size, last_offset = (int(sizes[0]), int(offsets[0])) if len(sizes) else (0, 0)
    width = await _width_by_offsets(index, layout) if last_offset else None
    if width is None:
        # The offsets do not tell, so only the size of the .bin can.
        possible = [*candidates, *_FLOAT_WIDTHS.get(layout.code, ())]
        fitting = (width for width in possible if width * last_size == data.size)
        width = next(fitting, min(candidates, default=0))
    if width not in candidates:
        if width in _FLOAT_WIDTHS.get(layout.code, ()):
            raise _floats(index, f"float{8 * width:.0f}")
        raise DamagedFileError(
            f"{index.location} is damaged: its offsets give {width:g} bytes a token, "
            f"which its dtype code {layout.code} does not allow; copy it again"
        )
    dtype, needed = candidates[int(width)], last_offset + last_size * int(width)
    if needed != data.size:
        cause = "was cut short, or " if data.size < needed else ""
        raise _mismatch(
            index,
            data,
            f"it describes {needed:,} bytes of {dtype}, but there are {data.size:,}, "
            f"so the .bin {cause}belongs to another index",
        )
    return dtype


async def _refuse_float32(pair: Pair) -> None:
    """Code 7 is DeepSpeed's uint32 and megatron-core's float32: only the values differ."""
    for start in {0, pair.tokens // 2, max(pair.tokens - _PROBE_ENTRIES, 0)}:
        values = await pair.read_tokens(start, min(start + _PROBE_ENTRIES, pair.tokens))
        if values.max(initial=0) >= _LEAST_FLOAT_BITS:
            raise _floats(pair.index, "float32")


def _floats(index: FileInfo, dtype: str) -> UnsupportedError:
    return UnsupportedError(f"{index.location} describes Megatron's {dtype} values, not token ids")


def _mismatch(index: FileInfo, data: FileInfo, detail: str) -> DamagedFileError:
    return DamagedFileError(
        f"{index.location} does not match {data.location}: {detail}; copy or make both again"
    )
