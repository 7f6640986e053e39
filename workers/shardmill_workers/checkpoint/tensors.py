"""Tensors whose bytes are recipes, and torch files made of them."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from shardmill_workers.formats import zip_writer
from shardmill_workers.formats.dtypes import FLOAT32, DType
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.formats.torch_pickle import (
    Shape,
    View,
    as_view,
    new_shape,
    new_tensor,
    write_tree,
)
from shardmill_workers.transfer.computed import Cast
from shardmill_workers.transfer.content import Constant, Content, Slice
from shardmill_workers.transfer.outputs import Segment

_STRUCT_CODES = {"float32": "f", "float64": "d", "float16": "e", "int64": "q", "int32": "i"}


class Tensor(NamedTuple):
    """`content` holds the elements in row-major order."""

    dtype: DType
    shape: Shape
    content: Content

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def stretch(self, start: int, shape: Shape) -> "Tensor":
        """The elements from `start` on, in another shape, with zeros past the end."""
        width = self.dtype.size
        return Tensor(
            self.dtype, shape, Slice(self.content, start * width, math.prod(shape) * width)
        )

    def cast(self, dtype: DType, name: str) -> "Tensor":
        """Integers and quantized values are left alone. `name` is for the overflow warning."""
        if dtype == self.dtype or not self.dtype.is_float:
            return self
        return Tensor(dtype, self.shape, Cast(self.content, self.dtype, dtype, name))

    def widened(self) -> "Tensor":
        """16-bit floats become fp32, which holds them exactly."""
        return self.cast(FLOAT32, "") if self.dtype.size < FLOAT32.size else self

    def pickled(self) -> Any:
        return new_tensor(self.dtype, self.shape, self.content)


class _Shaped(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Shape: ...


def pickled_shapes(parameters: Iterable[_Shaped]) -> Ordered:
    return Ordered((parameter.name, new_shape(parameter.shape)) for parameter in parameters)


def _scalar_bytes(view: View | None) -> bytes | None:
    if view is None or view.span != 1 or not isinstance(view.storage.data, Constant):
        return None
    return view.storage.data.data[view.offset * view.dtype.size :][: view.dtype.size]


def scalar_tensor(value: Any) -> Tensor | None:
    """A copy of a tensor of one element that was read at once; None for anything else."""
    data = _scalar_bytes(view := as_view(value))
    return Tensor(view.dtype, view.shape, Constant(data)) if view and data else None


def as_number(value: Any) -> Any:
    """The value of a tensor of one element that was read at once; anything else as it is."""
    data = _scalar_bytes(view := as_view(value))
    if view is None or data is None:
        return value
    code = _STRUCT_CODES.get(view.dtype.name)
    return struct.unpack(f"<{code}", data)[0] if code else data


class TorchTemplate:
    """A torch file that is laid out once, and can be filled with different data many times."""

    def __init__(self, tree: Any) -> None:
        pickled, self._storages = write_tree(tree)
        layout = zip_writer.lay_out(pickled, [stored.size for stored in self._storages])
        self._layout = [Constant(item) if isinstance(item, bytes) else item for item in layout]

    def segments(self, resolve: Callable[[Any], Content] = lambda data: data) -> list[Segment]:
        """`resolve` turns what each storage was given as its data into content."""
        return [
            resolve(self._storages[item].data) if isinstance(item, int) else item
            for item in self._layout
        ]


def torch_file(tree: Any) -> list[Segment]:
    return TorchTemplate(tree).segments()
