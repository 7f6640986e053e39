"""Contents that need arithmetic, done a bounded block at a time.

numpy is imported only when a block is computed: a plain conversion never pays for it.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.floats import INFINITY_BITS, decode, encode, magnitudes
from shardmill_workers.storage import Buffer
from shardmill_workers.transfer.content import (
    PART_BYTES,
    Content,
    Derived,
    Note,
    Notes,
    Part,
)

OVERFLOW, INFINITE, NOT_A_NUMBER = "overflow", "infinite", "not a number"
DIFFERENT, CLOSE = "different", "close"


class Blockwise(Content):
    """Made of units (elements or rows), each of which comes from the same unit of every source."""

    def __init__(self, sources: Sequence[Content], units: int, unit_bytes: int) -> None:
        self._sources = sources
        self._units = units
        self._unit_bytes = unit_bytes
        self.size = units * unit_bytes

    @abstractmethod
    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer: ...

    def _trimmed(
        self, units: int, begin: int, end: int, inputs: list[Buffer], notes: Notes
    ) -> Buffer:
        return memoryview(self._compute(inputs, units, notes))[begin:end]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        unit = self._unit_bytes
        step = max(1, max(PART_BYTES, self.grain) // unit)
        widths = [(source, source.size // max(self._units, 1)) for source in self._sources]
        while start < stop:
            first = start // unit
            last = min(first + step, -(-stop // unit))
            end = min(stop, last * unit)
            inputs = [list(s.parts(first * width, last * width)) for s, width in widths]
            compute = partial(self._trimmed, last - first, start - first * unit, end - first * unit)
            yield Derived(end - start, inputs, compute)
            start = end

    @property
    def spread(self) -> int:
        return max(source.spread for source in self._sources)

    @property
    def grain(self) -> int:
        return max(source.grain * self.size // max(source.size, 1) for source in self._sources)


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

    def __init__(self, sources: Sequence[Content], note: Note) -> None:
        super().__init__(sources, sources[0].size, 1)
        self._note = note

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        first = bytes(inputs[0])  # memoryviews compare a byte at a time
        if any(bytes(other) != first for other in inputs[1:]):
            notes.add(self._note)
        return first


class RoundsTo(Blockwise):
    """The first of two contents of floats. Adds `note` unless it rounds to the second."""

    def __init__(self, sources: Sequence[Content], dtypes: tuple[DType, DType], note: Note) -> None:
        super().__init__(sources, sources[0].size // dtypes[0].size, dtypes[0].size)
        self._dtypes, self._note = dtypes, note

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        wide, narrow = self._dtypes
        rounded = inputs[0] if wide == narrow else encode(decode(inputs[0], wide), narrow)
        if bytes(rounded) != bytes(inputs[1]):
            notes.add(self._note)
        return inputs[0]


class Measured(Blockwise):
    """The first of two contents of numbers. Notes by how much they differ, if they do."""

    def __init__(
        self, sources: Sequence[Content], dtype: DType, name: str, tolerance: tuple[float, float]
    ) -> None:
        """`tolerance` is absolute, and relative to the first."""
        super().__init__(sources, sources[0].size // dtype.size, dtype.size)
        self._dtype, self._name, self._tolerance = dtype, name, tolerance

    def _compute(self, inputs: list[Buffer], units: int, notes: Notes) -> Buffer:
        if (first := bytes(inputs[0])) == bytes(inputs[1]):
            return first
        import numpy as np

        (absolute, relative), dtype = self._tolerance, self._dtype
        with np.errstate(all="ignore"):
            own, other = (decode(data, dtype).astype("float64") for data in inputs)
            differs = (own != other) & ~(np.isnan(own) & np.isnan(other))
            gaps, sizes = np.abs(own - other)[differs], np.abs(own[differs])
            gaps[np.isnan(gaps)] = np.inf
            is_close = any(self._tolerance) and (gaps <= absolute + relative * sizes).all()
            shares = np.nan_to_num(gaps / sizes, nan=np.inf, posinf=np.inf)
        figures = float(gaps.max(initial=0)), float(shares.max(initial=0))
        notes.add(
            (CLOSE if is_close and np.isfinite(gaps).all() else DIFFERENT, self._name), *figures
        )
        return first
