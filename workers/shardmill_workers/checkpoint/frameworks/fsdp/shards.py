"""One rank's part of a tensor, as torch pickles a `DTensor` or a `ShardedTensor`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.tensor import Tensor, assemble
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.inert import Global, Instance
from shardmill_workers.formats.torch_pickle import (
    Shape,
    View,
    as_shape,
    as_view,
    contiguous_strides,
    new_shape,
)

_TENSOR = "torch.distributed.tensor"
_SPEC = f"{_TENSOR}._dtensor_spec"


class Piece(NamedTuple):
    shape: Shape
    """Of the whole."""
    offsets: Shape
    tensor: Tensor


class Mesh(NamedTuple):
    """What a resharded run keeps of the old one's."""

    device: Any
    names: tuple[str, ...]


def _subclass(value: Any) -> tuple[str, Any, Any] | None:
    """Its name, the arguments that rebuild it, and its state."""
    is_call = isinstance(value, Instance) and isinstance(value.factory, Global)
    if not is_call or value.factory.name != "_rebuild_from_type_v2":
        return None
    _, kind, arguments, state = value.arguments
    is_shard = kind.name in ("DTensor", "ShardedTensor")
    return (kind.name, arguments, state) if is_shard else None


def _attributes(state: Any) -> dict[str, Any]:
    """Pickle gives a class with slots two dicts."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts for key, value in (part or {}).items()}


def _mesh_of(value: Any) -> Instance | None:
    found = _subclass(value)
    is_dtensor = found and found[0] == "DTensor"
    return _attributes(found[2])["_spec"].attributes["mesh"] if found and is_dtensor else None


def local_view(value: Any) -> View | None:
    found = _subclass(value)
    return as_view(
        _attributes(found[2])["_local_tensor"] if found and found[0] == "DTensor" else value
    )


def describe_mesh(value: Any) -> Mesh | None:
    if (mesh := _mesh_of(value)) is None:
        return None
    known = mesh.attributes
    names = known.get("_mesh_dim_names", known.get("mesh_dim_names"))
    return Mesh(known.get("_device_type", known.get("device_type")), tuple(names or ()))


def _dtensor_pieces(files: Sequence[TorchFile], values: Sequence[Any]) -> list[Piece]:
    places = [
        tuple(mesh.attributes["_coordinate_on_dim"]) for mesh in map(_mesh_of, values) if mesh
    ]
    sizes, pieces = [1 + max(along) for along in zip(*places, strict=True)], []
    if len(set(places)) != len(files):
        raise ValueError("two of its files hold the same rank's part")
    for file, value, place in zip(files, values, places, strict=True):
        _, arguments, state = _subclass(value) or ("", [None] * 3, None)
        state, shape = _attributes(state), as_shape(arguments[2])
        offsets, lengths, is_copy = [0] * len(shape), list(shape), False
        placements = state["_spec"].attributes["placements"]
        for placement, index, count in zip(placements, place, sizes, strict=True):
            if placement.factory.name == "Replicate":
                is_copy |= index > 0
            elif placement.factory.name == "Shard":
                dim = placement.attributes["dim"]
                share = -(-lengths[dim] // count)
                start = min(index * share, lengths[dim])
                offsets[dim], lengths[dim] = offsets[dim] + start, min(share, lengths[dim] - start)
            else:
                raise UnsupportedError(
                    f"{file.location} has tensors placed as {placement.factory.name}, which is "
                    "not supported; only Shard and Replicate are"
                )
        if not is_copy:
            local = file.required_tensor(state["_local_tensor"])
            pieces.append(Piece(shape, tuple(offsets), local.reshape(*lengths)))
    return pieces


def _sharded_pieces(file: TorchFile, state: Any) -> Iterator[Piece]:
    shards, metadata, *_ = state
    for shard in shards:
        own = _attributes(shard.states[0])
        offsets = as_shape(_attributes(own["metadata"].states[0])["shard_offsets"])
        shape = as_shape(metadata.attributes["size"])
        yield Piece(shape, offsets, file.required_tensor(own["tensor"]))


def join_ranks(files: Sequence[TorchFile], values: Sequence[Any]) -> Tensor | None:
    """The whole of what every rank holds a part of. None if they are no parts."""
    if (first := _subclass(values[0])) is None:
        return None
    if first[0] == "DTensor":
        pieces = _dtensor_pieces(files, values)
    else:
        states = (found[2] for found in map(_subclass, values) if found)
        pieces = [
            p for f, state in zip(files, states, strict=True) for p in _sharded_pieces(f, state)
        ]
    if len({piece.shape for piece in pieces}) != 1:
        raise ValueError("the ranks disagree on the shape of a tensor")
    return assemble(pieces[0].shape, [piece[1:] for piece in pieces])


def new_mesh(mesh: Mesh | None, ranks: int, rank: int) -> Instance:
    """A call of `DeviceMesh` itself, since what it pickles changes with torch's version."""
    # Without a mesh to follow, the device is whichever the loading process has.
    accelerator = Instance(Global("torch._C", "_get_accelerator"))
    device = mesh.device if mesh else Instance(Global("builtins", "getattr"), (accelerator, "type"))
    names = mesh.names if mesh and len(mesh.names) == 1 else ("fsdp",)
    kind = Global("torch.distributed.device_mesh", "DeviceMesh")
    keywords = {"mesh_dim_names": names, "_init_backend": False, "_rank": rank}
    call = Instance(Global("functools", "partial"), (kind,), states=[(kind, (), keywords, None)])
    state = {"_device_type": device, "_mesh_dim_names": names, "_coordinate_on_dim": (rank,)}
    return Instance(
        call, (device, list(range(ranks))), states=[state | {"_dim_group_names": ["0"]}]
    )


def new_dtensor(tensor: Tensor, mesh: Instance, ranks: int, rank: int) -> Instance:
    """A rank's rows: each gets as many, until none are left."""
    rows, dtype = tensor.shape[0], Global("torch", tensor.dtype.name)
    start = min(rank * (share := -(-rows // ranks)), rows)
    local = pickled(tensor.narrow(0, start, min(share, rows - start)))
    strides, kind = contiguous_strides(tensor.shape), Global(_TENSOR, "DTensor")
    meta = Instance(Global(_SPEC, "TensorMeta"), (new_shape(tensor.shape), strides, dtype), "new")
    placements = (Instance(Global(_TENSOR, "Shard"), (0,), states=[{"dim": 0}]),)
    spec = Instance(
        Global(_SPEC, "DTensorSpec"),
        (mesh, placements, meta),
        states=[{"mesh": mesh, "placements": placements}],
    )
    layout = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    device = Instance(Global("torch", "device"), ("cpu",))
    wrapper = Global("torch._utils", "_rebuild_wrapper_subclass")
    arguments = (kind, dtype, tensor.shape, strides, 0, layout, device, False)
    state = (None, {"_local_tensor": local, "_spec": spec})
    return Instance(
        Global("torch._tensor", "_rebuild_from_type_v2"), (wrapper, kind, arguments, state)
    )
