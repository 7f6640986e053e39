"""Where each tensor-parallel slice lies in the whole tensor, whatever rule said so."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.tensors import Tensor
from shardmill_workers.formats.torch_pickle import Shape, as_count, as_shape
from shardmill_workers.transfer.computed import Column, Compared, interleave

_MOST_STRETCHES = 1_000_000


class Stretch(NamedTuple):
    """Elements that every row of the whole takes from the same row of one rank's slice."""

    start: int
    """In a row of the whole."""
    rank: int
    offset: int
    """In a row of the slice."""
    width: int


class Placement:
    """The whole and every slice are seen as tables of `rows` rows. Stretches may overlap."""

    def __init__(self, shape: Shape, rows: int, stretches: Sequence[Stretch]) -> None:
        self.shape, self._rows = shape, max(rows, 1)
        stretches = [stretch for stretch in stretches if stretch.width and rows]
        row = math.prod(shape) // self._rows
        bounds = sorted({0, row, *(s.start + step for s in stretches for step in (0, s.width))})
        self._widths = [stop - start for start, stop in pairwise(bounds)]
        self._holders: list[list[tuple[int, int]]] = [[] for _ in self._widths]
        for start, rank, offset, width in stretches:
            for index in range(bisect_left(bounds, start), bisect_left(bounds, start + width)):
                self._holders[index].append((rank, offset + bounds[index] - start))
        if bounds[-1] != row or not all(self._holders):
            raise ValueError(f"they do not fill the shape {list(shape)}")
        self._stretches = stretches

    def join(self, slices: Sequence[Tensor], note: tuple[str, str]) -> Tensor:
        """`note` is made if what several ranks hold is not the same on all of them."""
        rows, dtype = self._rows, slices[0].dtype
        if any(s.offset + s.width > slices[s.rank].numel // rows for s in self._stretches):
            raise ValueError("a slice is smaller than its rule says")
        sources = [tensor.content for tensor in slices]
        copies = []
        for copy in range(max(map(len, self._holders), default=1)):
            chosen = (holders[min(copy, len(holders) - 1)] for holders in self._holders)
            columns = [
                Column(rank, offset * dtype.size, width * dtype.size)
                for (rank, offset), width in zip(chosen, self._widths, strict=True)
            ]
            copies.append(interleave(sources, rows, columns))
        return Tensor(dtype, self.shape, Compared(copies, note) if copies[1:] else copies[0])


def replicated(shapes: Sequence[Shape]) -> Placement:
    if len(set(shapes)) > 1:
        raise ValueError("replicas differ in shape")
    numel = math.prod(shapes[0])
    return Placement(shapes[0], 1, [Stretch(0, rank, 0, numel) for rank in range(len(shapes))])


def fused(shape: Shape, dim: int, widths: Sequence[Sequence[int]]) -> Placement:
    """Parts lie one after another along `dim`; `widths[part][rank]` is each rank's share."""
    inner, start = math.prod(shape[dim + 1 :]), 0
    stretches, offsets = [], [0] * len(widths[0])
    for part in widths:
        for rank, width in enumerate(part):
            stretches.append(Stretch(start, rank, offsets[rank], width * inner))
            start, offsets[rank] = start + width * inner, offsets[rank] + width * inner
    return Placement(shape, math.prod(shape[:dim]), stretches)


def concatenated(shapes: Sequence[Shape], dim: int, parts: int = 1) -> Placement:
    if any(len(shape) <= dim for shape in shapes):
        raise ValueError(f"they have no dimension {dim}")
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
        raise ValueError(f"they differ in more than dimension {dim}")
    if any(shape[dim] % parts for shape in shapes):
        raise ValueError(f"they cannot be cut into {parts} parts")
    whole = (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
    return fused(whole, dim, [[shape[dim] // parts for shape in shapes]] * parts)


class _Piece(NamedTuple):
    rank: int
    start: int
    offset: int
    axes: list[tuple[int, int, int]]
    """A length, and its strides in the whole and in the slice."""

    def stretches(self) -> Iterator[Stretch]:
        *outer, (width, _, _) = self.axes
        if math.prod(length for length, _, _ in outer) > _MOST_STRETCHES:
            raise ValueError(f"their map has over {_MOST_STRETCHES:,} separate stretches")
        for index in product(*(range(length) for length, _, _ in outer)):
            start = self.start + sum(i * axis[1] for i, axis in zip(index, outer, strict=True))
            offset = self.offset + sum(i * axis[2] for i, axis in zip(index, outer, strict=True))
            yield Stretch(start, self.rank, offset, width)

    def fits_rows(self, rows: int, whole: int, own: int) -> bool:
        """Whether its first axis runs over the rows, and the others stay within one."""
        (length, step, own_step), *rest = self.axes
        return (
            bool(rest)
            and (length, step * rows, own_step * rows) == (rows, whole, own)
            and self.start + sum((n - 1) * stride for n, stride, _ in rest) < step
            and self.offset + sum((n - 1) * stride for n, _, stride in rest) < own_step
        )


def _piece(rank: int, saved: Mapping[str, Any]) -> _Piece:
    if saved.get("scale", 1) != 1:
        raise ValueError("they are stored scaled, which cannot be undone exactly")
    (start, strides), (offset, own_strides) = saved["source"], saved["dest"]
    axes = [(1, 1, 1)]  # the last one is contiguous on both sides
    stated = zip(as_shape(saved["shape"]), as_shape(strides), as_shape(own_strides), strict=True)
    for length, step, own_step in reversed(list(stated)):
        count, inner, own_inner = axes[0]
        if length == 1 or (step, own_step) == (count * inner, count * own_inner):
            axes[0] = (count * length, inner, own_inner)
        else:
            axes.insert(0, (length, step, own_step))
    return _Piece(rank, as_count(start), as_count(offset), axes)


def affine(saved: Mapping[str, Any], shapes: Sequence[Shape]) -> Placement:
    """AutoTP's map: strided pieces of the whole, and where each rank keeps them."""
    shape, sizes = as_shape(saved["logical_shape"]), [math.prod(own) for own in shapes]
    ranks = {int(rank): held for rank, held in saved["ranks"].items()}
    if [math.prod(as_shape(ranks[r]["shard_shape"])) for r in sorted(ranks)] != sizes:
        raise ValueError("their map is of other slices")
    pieces = [
        _piece(rank, piece)
        for rank in range(len(shapes))
        for piece in ranks[rank]["pieces"]
        if math.prod(as_shape(piece["shape"]))
    ]
    rows = pieces[0].axes[0][0] if pieces else 1
    if all(piece.fits_rows(rows, math.prod(shape), sizes[piece.rank]) for piece in pieces):
        pieces = [piece._replace(axes=piece.axes[1:]) for piece in pieces]
    else:
        rows = 1
    return Placement(shape, rows, [stretch for piece in pieces for stretch in piece.stretches()])
