"""AutoTP's maps: strided pieces of a whole tensor, and where each rank keeps them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.tensor import Tensor, assemble
from shardmill_workers.formats.torch_pickle import Shape, as_count, as_shape
from shardmill_workers.transfer.content import Note

_MOST_STRETCHES = 1_000_000


class _Stretch(NamedTuple):
    """Elements that every row of the whole takes from the same row of one rank's slice."""

    start: int
    """In a row of the whole."""
    rank: int
    offset: int
    """In a row of the slice."""
    width: int


class _Piece(NamedTuple):
    rank: int
    start: int
    offset: int
    axes: list[tuple[int, int, int]]
    """A length, and its strides in the whole and in the slice."""

    def stretches(self) -> Iterator[_Stretch]:
        *outer, (width, _, _) = self.axes
        if math.prod(length for length, _, _ in outer) > _MOST_STRETCHES:
            raise ValueError(f"their map has over {_MOST_STRETCHES:,} separate stretches")
        for index in product(*(range(length) for length, _, _ in outer)):
            start = self.start + sum(i * axis[1] for i, axis in zip(index, outer, strict=True))
            offset = self.offset + sum(i * axis[2] for i, axis in zip(index, outer, strict=True))
            yield _Stretch(start, self.rank, offset, width)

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


def affine(
    saved: Mapping[str, Any], shapes: Sequence[Shape], note: Note
) -> Callable[[Sequence[Tensor]], Tensor]:
    """Return what joins the slices. It makes `note` if what several ranks hold differs."""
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
    stretches = [stretch for piece in pieces for stretch in piece.stretches()]

    def join(slices: Sequence[Tensor]) -> Tensor:
        tables = [tensor.reshape(rows, -1) for tensor in slices]
        placed = [((0, s.start), tables[s.rank].narrow(1, s.offset, s.width)) for s in stretches]
        return assemble((rows, math.prod(shape) // rows), placed, note).reshape(*shape)

    return join
