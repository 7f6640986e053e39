"""Tensors as torch pickles them, and the values of those that have one element."""

import struct
from typing import Any

from shardmill_workers.checkpoint.tensor.views import Tensor
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.formats.torch_pickle import View, as_view, holds_tensors, new_tensor
from shardmill_workers.transfer.content import Constant

_STRUCT_CODES = {"float32": "f", "float64": "d", "float16": "e", "int64": "q", "int32": "i"}


def pickled(tensor: Tensor) -> Any:
    return new_tensor(tensor.dtype, tensor.shape, tensor.content)


def is_wrapped(value: Any) -> bool:
    """Whether it is no tensor but holds some, as a list or a quantized tensor does."""
    return as_view(value) is None and holds_tensors(value)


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


def float_tensor(number: float) -> Tensor:
    return Tensor(FLOAT32, (), Constant(struct.pack("<f", number)))
