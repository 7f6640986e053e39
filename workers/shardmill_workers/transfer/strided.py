"""Contents whose bytes lie in another order in their sources, copied a bounded tile at a time.

numpy is imported only when a tile is copied: a plain conversion never pays for it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage import Buffer
from shardmill_workers.transfer.content import PART_BYTES, Content, Derived, Notes, Part, overlaps

_TRANSPOSED_TILE_BYTES = 16 * MIB
"""A transposed tile is read as one run for each of its columns, so it must be large."""
_LEAST_STRIP_COLUMNS, _STRIP_BYTES = 16, 32 * KIB
_LEAST_DIRECT_BYTES = 32 * KIB
"""Runs this long are passed on as they are."""
_LEAST_SLICED_BYTES = KIB
"""Python joins rows this long at over 3 GB/s, which spares the 0.1 s of importing numpy."""
GAP_BYTES = 256
"""Reading this many unwanted bytes costs less than following another run."""


class Axis(NamedTuple):
    length: int
    stride: int
    """In bytes."""


def merged_axes(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same bytes in the same order. The last has stride 1."""
    merged = [Axis(1, 1)]
    for length, stride in reversed(axes):
        inner = merged[0]
        if length == 1 or stride == inner.length * inner.stride:
            merged[0] = Axis(length * inner.length, inner.stride)
        else:
            merged.insert(0, Axis(length, stride))
    return merged


class _Tile(NamedTuple):
    """A box of a view, and the runs of the source that hold it."""

    axes: list[Axis]
    """With the strides that it has once the runs are joined."""
    span: int
    steps: list[Axis]
    """Where the runs start, outermost first."""

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "_Tile":
        order, span = sorted(range(len(axes)), key=lambda index: axes[index].stride), 1
        while order:
            length, stride = axes[order[0]]
            if length > 1 and stride - span > GAP_BYTES:
                break
            span += (length - 1) * stride
            del order[0]
        packed, size = list(axes), span
        for index in order:
            packed[index] = Axis(axes[index].length, size)
            size *= axes[index].length
        return cls(packed, span, [axes[index] for index in reversed(order)])

    @property
    def bytes_read(self) -> int:
        return self.span * math.prod(length for length, _ in self.steps)

    def starts(self, offset: int) -> list[int]:
        starts = [offset]
        for length, stride in self.steps:
            starts = [start + index * stride for start in starts for index in range(length)]
        return starts

    def gather(self, inputs: list[Buffer], _notes: Notes) -> Buffer:
        import numpy as np

        *outer, (width, _) = self.axes
        shape, strides = [length for length, _ in outer], [stride for _, stride in outer]
        view = np.ndarray(
            shape, f"u{width}" if width in (1, 2, 4, 8) else f"V{width}", inputs[0], 0, strides
        )
        tile, step = np.empty_like(view, order="C"), shape[-1]
        if strides[-1] > min(strides):
            # A transpose is several times as fast in strips that stay in the CPU's cache.
            step = max(_LEAST_STRIP_COLUMNS, _STRIP_BYTES * step // view.nbytes)
        for first in range(0, shape[-1], step):
            tile[..., first : first + step] = view[..., first : first + step]
        return tile.reshape(-1).view("uint8").data


class Strided(Content):
    """A view of another content, such as some columns of a matrix, or its transpose."""

    __slots__ = ("_axes", "_offset", "_source", "_tile_bytes", "size")

    def __init__(self, source: Content, offset: int, axes: Sequence[Axis]) -> None:
        """`axes` are merged ones."""
        self._source, self._offset, self._axes = source, offset, axes
        self.size = math.prod(length for length, _ in axes)
        strides = [stride for _, stride in axes]
        is_ordered = strides == sorted(strides, reverse=True) or self._is_direct
        self._tile_bytes = PART_BYTES if is_ordered else _TRANSPOSED_TILE_BYTES

    @property
    def _is_direct(self) -> bool:
        return self._axes[-1].length >= _LEAST_DIRECT_BYTES

    def _box(self, start: int, most: int) -> tuple[int, list[Axis]]:
        """The largest box of at most so many bytes that begins there: its offset, and its axes."""
        offset, inner, box = self._offset, self.size, list[Axis]()
        for length, stride in self._axes:
            inner //= length
            index, start = divmod(start, inner)
            offset += index * stride
            if box:
                box.append(Axis(length, stride))
            elif not start and inner <= most:
                box.append(Axis(min(length - index, most // inner), stride))
        return offset, box

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        limit = self._axes[-1].length if self._is_direct else self._tile_bytes
        while start < stop:
            offset, box = self._box(start, min(limit, stop - start))
            size = math.prod(length for length, _ in box)
            if math.prod(length for length, _ in box[:-1]) == 1:
                yield from self._source.parts(offset, offset + size)
            elif (tile := _Tile.of(box)).bytes_read > 2 * self._tile_bytes:
                limit = size // 2
                continue
            else:
                read = self._source.parts
                runs = [part for at in tile.starts(offset) for part in read(at, at + tile.span)]
                yield Derived(size, [runs], tile.gather)
            start += size

    @property
    def spread(self) -> int:
        return self._source.spread_of(self.size)

    @property
    def grain(self) -> int:
        return max(self._source.grain, self._tile_bytes)


def _side_by_side(rows: int, inputs: list[Buffer], _notes: Notes) -> Buffer:
    if min(map(len, inputs)) >= rows * _LEAST_SLICED_BYTES:
        views = [(memoryview(data), len(data) // rows) for data in inputs]
        return b"".join([view[i * n : i * n + n] for i in range(rows) for view, n in views])
    import numpy as np

    tables = [np.frombuffer(data, "uint8").reshape(rows, -1) for data in inputs]
    return np.concatenate(tables, axis=1).reshape(-1).data


class Interleaved(Content):
    """Contents side by side, each seen as a table of `rows` rows."""

    __slots__ = ("_bounds", "_sources", "_widths", "size")

    def __init__(self, sources: Sequence[Content], rows: int) -> None:
        self._sources, self._widths = sources, [source.size // rows for source in sources]
        self._bounds = list(accumulate(self._widths, initial=0))
        self.size = rows * self._bounds[-1]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        width, is_direct = self._bounds[-1], min(self._widths) >= _LEAST_DIRECT_BYTES
        most_rows = max(PART_BYTES, self.grain) // width
        while start < stop:
            row, first = divmod(start, width)
            rows = 0 if first or is_direct else min(most_rows, (stop - start) // width)
            if rows > 1:
                pairs = zip(self._sources, self._widths, strict=True)
                inputs = [list(s.parts(row * own, (row + rows) * own)) for s, own in pairs]
                yield Derived(rows * width, inputs, partial(_side_by_side, rows))
                start += rows * width
                continue
            last = min(width, first + stop - start)
            for index, begin, end in overlaps(self._bounds, first, last):
                base = row * self._widths[index]
                yield from self._sources[index].parts(base + begin, base + end)
            start += last - first

    @property
    def spread(self) -> int:
        return max(source.spread for source in self._sources)

    @property
    def grain(self) -> int:
        return max(source.grain for source in self._sources)
