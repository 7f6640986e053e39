"""The header of a safetensors file: a length, then JSON that places each tensor."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import DTYPES, DType
from shardmill_workers.formats.torch_pickle import Shape, as_count, as_shape

LENGTH = struct.Struct("<Q")
MOST_HEADER_BYTES = 100_000_000  # the limit of the format's own reader
_METADATA = "__metadata__"
_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values()}


class Placed(NamedTuple):
    dtype: DType
    shape: Shape
    offset: int
    size: int


def write_header(tensors: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """The tensors' data must follow in this order, without gaps."""
    header: dict[str, object] = {_METADATA: metadata}
    start = 0
    for name, dtype, shape in tensors:
        if dtype.safetensors is None or name == _METADATA:
            raise UnsupportedError(
                f"safetensors cannot hold {name!r} ({dtype.name}); use --format torch"
            )
        stop = start + math.prod(shape) * dtype.size
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_HEADER_BYTES:
        raise UnsupportedError("a safetensors file cannot list so many; lower --max-shard-size")
    return LENGTH.pack(len(text)) + text


def parse_header(text: bytes, data_size: int) -> tuple[dict[str, Placed], dict[str, str]]:
    """Return the tensors, and the header's metadata."""
    header, placed, end = json.loads(text), {}, 0
    metadata = header.pop(_METADATA, None) or {}
    for name, entry in header.items():
        dtype, shape = _DTYPES[entry["dtype"]], as_shape(entry["shape"])
        start, stop = map(as_count, entry["data_offsets"])
        if stop - start != math.prod(shape) * dtype.size:
            raise ValueError(f"the size of {name!r} is not that of its shape")
        placed[name] = Placed(dtype, shape, start, stop - start)
    for start, size in sorted(tensor[2:] for tensor in placed.values()):
        if start != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end += size
    if end > data_size:
        raise EOFError
    return placed, dict(metadata)
