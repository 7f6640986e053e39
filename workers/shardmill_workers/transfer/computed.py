"""Contents that need arithmetic or a strided copy, done a bounded block at a time.

numpy is imported only when a block is computed: a plain conversion never pays for it.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.floats import INFINITY_BITS, decode, encode, magnitudes
from shardmill_workers.storage import Buffer
from shardmill_workers.transfer.content import (
    PART_BYTES,
    Content,
    Derived,
    Joined,
    Notes,
    Part,
    Slice,
)

OVERFLOW, INFINITE, NOT_A_NUMBER = "overflow", "infinite", "not a number"


def _as_bytes(array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view("uint8"))


class Blockwise(Content):
    """Made of units (elements or rows), each of which comes from the same unit of every source."""

    def __init__(self, sources: Sequence[Content], units: int, unit_bytes: int) -> None:
        self._sources = sources
        self._units = units
        self._unit_bytes = unit_bytes
        self.size = units * unit_bytes

    @abstractmethod
    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer: ...

    def _input_range(self, source: Content, first: int, last: int) -> tuple[int, int]:
        width = source.size // self._units
        return first * width, last * width

    def _trimmed(
        self, units: int, begin: int, end: int, inputs: list[Buffer], notes: Notes
    ) -> Buffer:
        return memoryview(self._compute(inputs, units, notes))[begin:end]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        unit = self._unit_bytes
        while start < stop:
            first = start // unit
            last = min(first + max(1, PART_BYTES // unit), -(-stop // unit))
            end = min(stop, last * unit)
            inputs = [list(s.parts(*self._input_range(s, first, last))) for s in self._sources]
            compute = partial(self._trimmed, last - first, start - first * unit, end - first * unit)
            yield Derived(end - start, inputs, compute)
            start = end

    @property
    def spread(self) -> int:
        return max(source.spread for source in self._sources)


class Cast(Blockwise):
    """Rounds to the nearest even, as torch does, and notes values that become infinite."""

    def __init__(self, source: Content, before: DType, after: DType, name: str) -> None:
        super().__init__([source], source.size // before.size, after.size)
        self._before, self._after, self._name = before, after, name

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        result = encode(decode(inputs[0], self._before), self._after)
        if self._after.size <= self._before.size:
            sizes, infinity = magnitudes(result, self._after), INFINITY_BITS[self._after.name]
            if sizes.max() >= infinity:
                before = magnitudes(inputs[0], self._before)[sizes == infinity]
                if (before < INFINITY_BITS[self._before.name]).any():
                    notes.add((OVERFLOW, self._name))
        return result


class Scanned(Blockwise):
    """Unchanged, with a note if any value is infinite or NaN."""

    def __init__(self, source: Content, dtype: DType, name: str) -> None:
        super().__init__([source], source.size // dtype.size, dtype.size)
        self._dtype, self._name = dtype, name

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        infinity = INFINITY_BITS[self._dtype.name]
        if (largest := magnitudes(inputs[0], self._dtype).max()) >= infinity:
            notes.add((INFINITE if largest == infinity else NOT_A_NUMBER, self._name))
        return inputs[0]


class Mean(Blockwise):
    """Adds from zero in order and then divides, which rounds as DeepSpeed's converter does."""

    def __init__(self, sources: Sequence[Content], dtype: DType) -> None:
        super().__init__(sources, sources[0].size // dtype.size, dtype.size)
        self._dtype = dtype

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        import numpy as np

        dtype, total = self._dtype, 0
        with np.errstate(all="ignore"):
            for data in inputs:
                total = decode(encode(total + decode(data, dtype), dtype), dtype)
            return encode(total / len(inputs), dtype)


class Compared(Blockwise):
    """The first of several contents that should be equal. Adds `note` if they are not."""

    def __init__(self, sources: Sequence[Content], note: tuple[str, str]) -> None:
        super().__init__(sources, sources[0].size, 1)
        self._note = note

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        first = bytes(inputs[0])  # memoryviews compare a byte at a time
        if any(bytes(other) != first for other in inputs[1:]):
            notes.add(self._note)
        return first


class Column(NamedTuple):
    """Bytes that every row takes from the same row of one source."""

    source: int
    offset: int
    width: int


class _Interleaved(Blockwise):
    def __init__(self, sources: Sequence[Content], rows: int, columns: Sequence[Column]) -> None:
        super().__init__(sources, rows, sum(column.width for column in columns))
        self._columns = columns

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        import numpy as np

        tables = [
            np.frombuffer(data, "uint8").reshape(units, len(data) // units) for data in inputs
        ]
        blocks = [tables[c.source][:, c.offset : c.offset + c.width] for c in self._columns]
        return _as_bytes(np.concatenate(blocks, axis=1))


def interleave(sources: Sequence[Content], rows: int, columns: Sequence[Column]) -> Content:
    """Join sources side by side, each seen as a table of `rows` rows."""
    if rows > 1 and sum(column.width for column in columns) <= PART_BYTES:
        return _Interleaved(sources, rows, columns)
    return Joined(
        Slice(sources[c.source], row * (sources[c.source].size // rows) + c.offset, c.width)
        for row in range(rows)
        for c in columns
    )


class Strided(Blockwise):
    """A view whose elements do not lie in order, such as a transposed matrix."""

    def __init__(
        self, source: Content, shape: Sequence[int], strides: Sequence[int], element_bytes: int
    ) -> None:
        super().__init__([source], shape[0], math.prod(shape[1:]) * element_bytes)
        self._shape = (*shape[1:], element_bytes)
        self._strides = (*(stride * element_bytes for stride in strides), 1)

    def _input_range(self, source: Content, first: int, last: int) -> tuple[int, int]:
        steps = zip(self._shape, self._strides[1:], strict=True)
        row_span = 1 + sum((size - 1) * stride for size, stride in steps)
        return first * self._strides[0], (last - 1) * self._strides[0] + row_span

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        import numpy as np

        view = np.ndarray((units, *self._shape), "uint8", inputs[0], strides=self._strides)
        return _as_bytes(np.ascontiguousarray(view))
