"""How torch puts tensors in a pickle: as calls on storages whose bytes lie elsewhere."""

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill_workers.formats.dtypes import DTYPES, UINT8, DType
from shardmill_workers.formats.inert import Global, Instance, Ordered, children
from shardmill_workers.formats.pickle_reader import read_pickle
from shardmill_workers.formats.pickle_writer import write_pickle

Shape = tuple[int, ...]

_MOST_DIMENSIONS = 64
_SIZE = Global("torch", "Size")
_UNTYPED = Global("torch.storage", "UntypedStorage")
_STORAGE_TYPES = {"UntypedStorage": UINT8} | {d.storage: d for d in DTYPES.values() if d.storage}


@dataclass(slots=True)
class Storage:
    key: str
    kind: Global
    count: int
    data: Any = field(default=None, compare=False)
    """Where the bytes are. Whoever reads or writes the file sets and uses it."""

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def dtype(self) -> DType:
        return _STORAGE_TYPES[self.kind.name]

    @property
    def size(self) -> int:
        return self.count * self.dtype.size


class View(NamedTuple):
    """A tensor: elements of a storage."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or step == dense for size, step, dense in steps)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


def as_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size or offset is not a whole number")
    return value


def as_shape(value: Any) -> Shape:
    if isinstance(value, Instance) and value.factory == _SIZE:
        value = value.arguments[0]
    if not isinstance(value, list | tuple) or len(value) > _MOST_DIMENSIONS:
        raise ValueError("a shape is not a short list")
    return tuple(map(as_count, value))


def as_view(value: Any) -> View | None:
    """Interpret a tensor or parameter; return None for anything else."""
    if not isinstance(value, Instance) or not isinstance(value.factory, Global):
        return None
    name, arguments = value.factory.name, value.arguments
    if not value.factory.module.startswith("torch."):
        return None
    if name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
        return as_view(Instance(arguments[0], arguments[2]))
    if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return as_view(arguments[0])
    if name not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return None
    storage, offset, shape, strides = arguments[:4]
    is_v3 = name.endswith("v3")
    if any(any(flags.values()) for flags in arguments[7 if is_v3 else 6 :] if flags):
        raise ValueError("a tensor is stored negated or conjugated")
    dtype = DTYPES[arguments[6].name] if is_v3 else storage.dtype
    view = View(storage, dtype, as_count(offset), as_shape(shape), as_shape(strides))
    if view.span and (view.offset + view.span) * dtype.size > storage.size:
        raise ValueError("a tensor lies outside its storage")
    return view


def holds_tensors(value: Any) -> bool:
    """Whether there is a storage anywhere in it, as in a list or a quantized tensor."""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(item := waiting.pop(), Storage):
            return True
        if id(item) not in seen:
            seen.add(id(item))
            waiting += children(item)
    return False


def new_shape(shape: Shape) -> Instance:
    return Instance(_SIZE, (tuple(shape),))


def new_tensor(dtype: DType, shape: Shape, data: Any) -> Instance:
    """A tensor with a storage of its own, whose bytes `data` stands for."""
    count = math.prod(shape)
    layout = (0, tuple(shape), contiguous_strides(shape), False, Ordered())
    if dtype.storage:
        storage = Storage("", Global("torch", dtype.storage), count, data)
        return Instance(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *layout))
    storage = Storage("", _UNTYPED, count * dtype.size, data)
    arguments = (storage, *layout, Global("torch", dtype.name))
    return Instance(Global("torch._utils", "_rebuild_tensor_v3"), arguments)


def read_tree(stream: io.BytesIO, origin: str) -> tuple[Any, dict[str, Storage]]:
    """Return what was saved, and its storages by key."""
    storages: dict[str, Storage] = {}

    def find_storage(identifier: Any) -> Storage:
        tag, kind, key, _device, count, *view = identifier
        if tag != "storage" or any(view) or kind.name not in _STORAGE_TYPES:
            raise ValueError("it has a kind of storage that is not supported")
        if not isinstance(key, str):
            raise ValueError("a storage's key is not text")
        storage = Storage(key, kind, as_count(count))
        # Empty storages of different types can share a key.
        return storages.setdefault(key, storage) if storage.count else storage

    return read_pickle(stream, origin, find_storage), storages


def write_tree(tree: Any) -> tuple[bytes, list[Storage]]:
    """Return a pickle, and the storages that it calls "0", "1" and so on."""
    storages: list[Storage] = []
    keys: dict[object, str] = {}

    def name_storage(value: Any) -> tuple[Any, ...] | None:
        if type(value) is not Storage:
            return None
        identity = id(value) if value.count else value.kind
        if identity not in keys:
            keys[identity] = str(len(storages))
            storages.append(value)
        return ("storage", value.kind, keys[identity], "cpu", value.count)

    return write_pickle(tree, name_storage), storages
