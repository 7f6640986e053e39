"""A `torch.distributed.checkpoint`: torch files laid end to end, and a pickled table of them.

The keys are those of `{"model": ..., "optimizer": ...}` filled by torch's `get_state_dict`.
"""

import struct
from collections.abc import Iterator
from typing import Any

from shardmill_workers.checkpoint.description import (
    STEP,
    WEIGHT,
    Checkpoint,
    Parameter,
    plain_settings,
)
from shardmill_workers.checkpoint.merging import Model
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets.naming import strip_prefix
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.tensors import Tensor, as_number, scalar_tensor, torch_file
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.formats.inert import Global, Instance, new_object
from shardmill_workers.formats.pickle_writer import write_pickle
from shardmill_workers.formats.torch_pickle import new_shape
from shardmill_workers.sizes import MIB
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output, Segment

METADATA_FILE = ".metadata"
_FILE_BYTES = 256 * MIB
_TYPES = "torch.distributed.checkpoint.metadata"

Path = tuple[str | int, ...]


def _scalar(state: str, value: Any) -> Any:
    number = as_number(value)
    if state == STEP and type(number) in (int, float):  # torch's optimizers want a tensor
        return Tensor(FLOAT32, (), Constant(struct.pack("<f", number)))
    return scalar_tensor(value) or value


def _states(parameter: Parameter) -> Iterator[tuple[str, Any]]:
    yield from ((state, _scalar(state, value)) for state, value in parameter.scalars.items())
    yield from ((state, t.widened()) for state, t in parameter.states.items() if state != WEIGHT)


def dcp_items(model: Model, prefix: str | None) -> Iterator[tuple[Path, Any]]:
    """Tensors, and other values as they are to be pickled."""
    weights = {
        p.name: p.weight if p.role == "buffer" else p.weight.widened() for p in model.parameters
    }
    # A state dict has a tied tensor under each of its names, and torch asks for them all.
    weights |= {name: weights[stored] for name, stored in model.aliases.items()}
    names = strip_prefix(weights, prefix)
    for name, weight in weights.items():
        yield ("model", names[name]), weight
    trained = [parameter for parameter in model.parameters if parameter.role == "trained"]
    for parameter in trained:
        for state, value in _states(parameter):
            yield ("optimizer", "state", names[parameter.name], state), value
    for index, settings in enumerate(model.settings):
        members = [names[parameter.name] for parameter in trained if parameter.group == index]
        for key, value in {**plain_settings(settings), "params": members}.items():
            yield ("optimizer", "param_groups", index, key), value


def _tensor_metadata(tensor: Tensor) -> Instance:
    properties = (
        Global("torch", tensor.dtype.name),
        Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,
        Instance(Global(_TYPES, "_MEM_FORMAT_ENCODING"), (0,)),
        False,
    )
    size, origin = new_shape(tensor.shape), new_shape((0,) * len(tensor.shape))
    return new_object(
        _TYPES,
        "TensorStorageMetadata",
        properties=Instance(Global(_TYPES, "TensorProperties"), how="new", states=[properties]),
        size=size,
        chunks=[new_object(_TYPES, "ChunkStorageMetadata", offsets=origin, sizes=size)],
    )


class _Files:
    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self._segments: list[Segment] = []
        self._size = 0

    def append(self, segments: list[Segment]) -> Instance:
        size = sum(segment.size for segment in segments)
        if not self.outputs or self._size + size > _FILE_BYTES:
            self._segments, self._size = [], 0
            self.outputs.append(Output(f"__0_{len(self.outputs)}.distcp", self._segments))
        place = {"relative_path": self.outputs[-1].name, "offset": self._size, "length": size}
        self._segments += segments
        self._size += size
        return new_object("torch.distributed.checkpoint.filesystem", "_StorageInfo", **place)


def write_dcp(checkpoint: Checkpoint, model: Model, request: ConvertRequest) -> Product:
    checkpoint.require_optimizer_states()
    files, described, paths, places = _Files(), {}, {}, {}
    for path, value in dcp_items(model, request.strip_prefix):
        key = ".".join(map(str, path))
        paths[key] = path
        if isinstance(value, Tensor):
            described[key] = _tensor_metadata(value)
            origin = new_shape((0,) * len(value.shape))
            index = new_object(_TYPES, "MetadataIndex", fqn=key, index=0, offset=origin)
            places[index] = files.append(torch_file(value.pickled()))
        else:
            described[key] = Instance(Global(_TYPES, "BytesStorageMetadata"), how="new")
            index = new_object(_TYPES, "MetadataIndex", fqn=key, index=None)
            places[index] = files.append(torch_file(value))
    metadata = new_object(
        _TYPES,
        "Metadata",
        state_dict_metadata=described,
        planner_data=paths,
        storage_data=places,
        storage_meta=None,
        version="1.0.0",
    )
    product = Product(files.outputs, [], rivals=["__*.metadata"])
    product.add_marker(METADATA_FILE, write_pickle(metadata))
    if checkpoint.excludes_frozen:
        product.warnings.append(
            "the checkpoint was saved without its frozen parameters, so the output lacks them "
            "too; load it with allow_partial_load"
        )
    return product
