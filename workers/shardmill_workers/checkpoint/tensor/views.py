"""`Tensor` and its views. A view of joined pieces is the join of views of the pieces."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from shardmill_workers.formats.dtypes import FLOAT32, DType
from shardmill_workers.formats.torch_pickle import Shape, contiguous_strides
from shardmill_workers.transfer.computed import Cast, Compared
from shardmill_workers.transfer.content import Content, Joined, Note, Slice, Zeros, overlaps
from shardmill_workers.transfer.strided import Axis, Interleaved, Strided, merged_axes

_MOST_CUTS_PER_PIECE = 64
"""On average. Keeps the time linear for pieces that a stranger has placed."""


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Tensor:
    """Nothing is read until a task expands `content`. A wrong view raises `ValueError`."""

    __slots__ = ("_content", "dtype", "shape")

    def __init__(self, dtype: DType, shape: Shape, content: Content | None) -> None:
        self.dtype, self.shape, self._content = dtype, shape, content

    @property
    def content(self) -> Content:
        """The elements in row-major order."""
        if self._content is None:
            self._content = self._lower() if self.numel else Zeros(0)
        return self._content

    def _lower(self) -> Content:
        raise NotImplementedError

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    def holding(self, content: Content) -> "Tensor":
        return Tensor(self.dtype, self.shape, content)

    def as_strided(self, shape: Shape, strides: Shape, offset: int = 0) -> "Tensor":
        """A view of its row-major elements."""
        return _View(self.dtype, shape, self.content, strides, offset)

    def narrow(self, axis: int, start: int, length: int) -> "Tensor":
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise ValueError(f"{list(self.shape)} has no {length} from {start} on along {axis}")
        return self if length == self.shape[axis] else self._narrow(axis, start, length)

    def _narrow(self, axis: int, start: int, length: int) -> "Tensor":
        strides = contiguous_strides(self.shape)
        return self.as_strided(_with(self.shape, axis, length), strides, start * strides[axis])

    def permute(self, *order: int) -> "Tensor":
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"{list(order)} does not order the axes of {list(self.shape)}")
        return self._permute(order)

    def _permute(self, order: Shape) -> "Tensor":
        return self.as_strided(self.shape, contiguous_strides(self.shape))._permute(order)

    def reshape(self, *shape: int) -> "Tensor":
        if -1 in shape:
            shape = _with(shape, shape.index(-1), self.numel // max(-math.prod(shape), 1))
        if math.prod(shape) != self.numel or any(length < 0 for length in shape):
            raise ValueError(f"{list(self.shape)} cannot be seen as {list(shape)}")
        if shape == self.shape:
            return self
        pushed = self._reshape(shape) if self.numel else None
        return pushed or Tensor(self.dtype, shape, self.content)

    def _reshape(self, shape: Shape) -> "Tensor | None":
        """None if only its row-major elements can be seen so."""
        return None

    def select(self, axis: int, index: int) -> "Tensor":
        return self.narrow(axis, index, 1).reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def split(self, axis: int, lengths: Sequence[int]) -> list["Tensor"]:
        if sum(lengths) != self.shape[axis]:
            raise ValueError(f"{list(self.shape)} has no parts of {list(lengths)} along {axis}")
        bounds = pairwise(accumulate(lengths, initial=0))
        return [self.narrow(axis, start, stop - start) for start, stop in bounds]

    def flat_slice(self, start: int, shape: Shape) -> "Tensor":
        """The row-major elements from `start` on, in another shape, with zeros past the end."""
        width = self.dtype.size
        content = Slice(self.content, start * width, math.prod(shape) * width)
        return Tensor(self.dtype, shape, content)

    def cast(self, dtype: DType, name: str) -> "Tensor":
        """Integers and quantized values are left alone. `name` is for the note of an overflow."""
        if dtype == self.dtype or not self.dtype.is_float:
            return self
        return Tensor(dtype, self.shape, Cast(self.content, self.dtype, dtype, name))

    def widened(self) -> "Tensor":
        """16-bit floats become fp32, which holds them exactly."""
        return self.cast(FLOAT32, "") if self.dtype.size < FLOAT32.size else self

    def equal_to(self, others: Sequence["Tensor"], note: Note) -> "Tensor":
        """Itself; whoever reads it reads the others too, and makes the note if any differs."""
        if any((other.dtype, other.shape) != (self.dtype, self.shape) for other in others):
            raise ValueError("copies of one tensor differ in their types or shapes")
        contents = [tensor.content for tensor in (self, *others)]
        return self.holding(Compared(contents, note)) if others else self


class _View(Tensor):
    __slots__ = ("_offset", "_source", "_strides")

    def __init__(
        self, dtype: DType, shape: Shape, source: Content, strides: Shape, offset: int
    ) -> None:
        super().__init__(dtype, shape, None)
        self._source, self._strides, self._offset = source, strides, offset

    def _axes(self) -> list[Axis]:
        width = self.dtype.size
        axes = map(Axis, self.shape, (stride * width for stride in self._strides))
        return merged_axes([*axes, Axis(width, 1)])

    def _lower(self) -> Content:
        axes, offset = self._axes(), self._offset * self.dtype.size
        if len(axes) > 1:
            return Strided(self._source, offset, axes)
        is_whole = self.nbytes == self._source.size
        return self._source if is_whole else Slice(self._source, offset, self.nbytes)

    def _view(self, shape: Shape, strides: Shape, shift: int = 0) -> Tensor:
        return _View(self.dtype, shape, self._source, strides, self._offset + shift)

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        shape = _with(self.shape, axis, length)
        return self._view(shape, self._strides, start * self._strides[axis])

    def _permute(self, order: Shape) -> Tensor:
        shape, strides = (tuple(own[i] for i in order) for own in (self.shape, self._strides))
        return self._view(shape, strides)

    def _reshape(self, shape: Shape) -> Tensor | None:
        """Each new axis must be a factor of a merged one."""
        axes, strides, width = self._axes(), [], self.dtype.size
        left, stride = axes.pop()
        left, stride = left // width, width
        for length in reversed(shape):
            if left == 1 and axes:
                left, stride = axes.pop()
            if left % length:
                return None
            strides.append(stride // width)
            left, stride = left // length, stride * length
        return self._view(shape, tuple(reversed(strides)))


class _Concatenated(Tensor):
    __slots__ = ("_axis", "_bounds", "_pieces")

    def __init__(self, pieces: Sequence[Tensor], axis: int) -> None:
        self._pieces, self._axis = pieces, axis
        self._bounds = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))
        super().__init__(pieces[0].dtype, _with(pieces[0].shape, axis, self._bounds[-1]), None)

    def _lower(self) -> Content:
        contents, rows = [p.content for p in self._pieces], math.prod(self.shape[: self._axis])
        return Joined(contents) if rows == 1 else Interleaved(contents, rows)

    def _each(self, view: Callable[[Tensor], Tensor], axis: int) -> Tensor:
        return _Concatenated([view(piece) for piece in self._pieces], axis)

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        if not length:
            return zeros(self.dtype, _with(self.shape, axis, 0))
        if axis != self._axis:
            return self._each(lambda piece: piece._narrow(axis, start, length), self._axis)
        parts = overlaps(self._bounds, start, start + length)
        return concatenate([self._pieces[i].narrow(axis, a, b - a) for i, a, b in parts], axis)

    def _permute(self, order: Shape) -> Tensor:
        return self._each(lambda piece: piece._permute(order), order.index(self._axis))

    def _reshape(self, shape: Shape) -> Tensor | None:
        """Possible if some new axis has the same rows, and each piece is whole steps along it."""
        rows = math.prod(self.shape[: self._axis])
        axes = [axis for axis in range(len(shape)) if math.prod(shape[:axis]) == rows]
        if not axes or any(p.numel % (self.numel // shape[axes[-1]]) for p in self._pieces):
            return None
        return self._each(lambda piece: piece.reshape(*_with(shape, axes[-1], -1)), axes[-1])

    def cast(self, dtype: DType, name: str) -> Tensor:
        if dtype == self.dtype or not self.dtype.is_float:
            return self
        return self._each(lambda piece: piece.cast(dtype, name), self._axis)


def zeros(dtype: DType, shape: Shape) -> Tensor:
    return Tensor(dtype, shape, Zeros(math.prod(shape) * dtype.size))


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    if any(len(tensor.shape) <= axis for tensor in tensors):
        raise ValueError(f"they have no dimension {axis}")
    if len({(tensor.dtype, _with(tensor.shape, axis, 0)) for tensor in tensors}) != 1:
        raise ValueError(f"they differ in their types, or in more than dimension {axis}")
    filled = [tensor for tensor in tensors if tensor.shape[axis]] or tensors[:1]
    return _Concatenated(filled, axis) if filled[1:] else filled[0]


def join_parts(shares: Sequence[Tensor], axis: int, widths: Sequence[Sequence[int]]) -> Tensor:
    """Parts lie one after another along `axis`; `widths[part][rank]` is each rank's share."""
    cut = [t.split(axis, own) for t, own in zip(shares, zip(*widths, strict=True), strict=True)]
    return concatenate([share for part in zip(*cut, strict=True) for share in part], axis)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    return concatenate([tensor.reshape(1, *tensor.shape) for tensor in tensors])


def assemble(
    shape: Shape, pieces: Sequence[tuple[Shape, Tensor]], replicas: Note | None = None
) -> Tensor:
    """The tensor that has each piece at its offsets. They must cover it.

    They may overlap only with `replicas`, the note to make where they then differ.
    """
    for offsets, piece in pieces:
        ends = zip(offsets, piece.shape, shape, strict=True)
        if any(start < 0 or start + length > whole for start, length, whole in ends):
            raise ValueError(f"a piece at {list(offsets)} lies outside {list(shape)}")
    if pieces and not math.prod(shape):
        return zeros(pieces[0][1].dtype, shape)
    return _assemble(shape, [piece for piece in pieces if piece[1].numel], 0, replicas)


def _assemble(
    shape: Shape, pieces: Sequence[tuple[Shape, Tensor]], axis: int, replicas: Note | None
) -> Tensor:
    """The pieces are whole along the axes before this one. Cut it into slabs where any ends."""
    if not pieces:
        raise ValueError("the pieces leave a gap")
    if axis == len(shape):
        first, *others = (piece for _, piece in pieces)
        if others and replicas is None:
            raise ValueError("the pieces overlap")
        return first.equal_to(others, replicas) if replicas else first
    spans = [(offsets[axis], offsets[axis] + piece.shape[axis]) for offsets, piece in pieces]
    bounds = sorted({0, shape[axis]}.union(*spans))
    cuts = sum(bisect_left(bounds, stop) - bisect_left(bounds, start) for start, stop in spans)
    if cuts > _MOST_CUTS_PER_PIECE * len(pieces):
        raise ValueError("the pieces overlap, or lie in nothing like a grid")
    slabs: list[list[tuple[Shape, Tensor]]] = [[] for _ in bounds[1:]]
    for (offsets, piece), (start, stop) in zip(pieces, spans, strict=True):
        for index in range(bisect_left(bounds, start), bisect_left(bounds, stop)):
            length = bounds[index + 1] - bounds[index]
            slabs[index].append((offsets, piece.narrow(axis, bounds[index] - start, length)))
    return concatenate([_assemble(shape, slab, axis + 1, replicas) for slab in slabs], axis)
