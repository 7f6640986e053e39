"""Writes a `torch.distributed.checkpoint`: torch files end to end, and a pickled table of them."""

from itertools import product
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import NOTES, Path
from shardmill_workers.checkpoint.containers.folder import METADATA_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_writer import TorchTemplate, torch_file
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.formats.inert import Global, Instance, new_object
from shardmill_workers.formats.pickle_writer import write_pickle
from shardmill_workers.formats.torch_pickle import Shape, new_shape, new_tensor
from shardmill_workers.sizes import MIB
from shardmill_workers.transfer.outputs import Output, Segment

_FILE_BYTES = 256 * MIB
_TYPES = "torch.distributed.checkpoint.metadata"


def _properties(tensor: Tensor) -> Instance:
    state = (
        Global("torch", tensor.dtype.name),
        Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,
        Instance(Global(_TYPES, "_MEM_FORMAT_ENCODING"), (0,)),
        False,
    )
    return Instance(Global(_TYPES, "TensorProperties"), how="new", states=[state])


class DcpWriter:
    def __init__(self) -> None:
        self.notes: dict[str, int] = {}
        self._outputs: list[Output] = []
        self._segments: list[Segment] = []
        self._size = 0
        self._described: dict[str, Instance] = {}
        self._paths: dict[str, Path] = {}
        self._places: dict[Instance, Instance] = {}
        self._chunks: dict[str, list[tuple[Instance | None, Instance]]] = {}
        self._templates: dict[object, TorchTemplate] = {}

    def _append(self, segments: list[Segment]) -> Instance:
        size = sum(segment.size for segment in segments)
        if not self._outputs or self._size + size > _FILE_BYTES:
            self._segments, self._size = [], 0
            self._outputs.append(Output(f"__0_{len(self._outputs)}.distcp", self._segments))
        place = {"relative_path": self._outputs[-1].name, "offset": self._size, "length": size}
        self._segments += segments
        self._size += size
        return new_object("torch.distributed.checkpoint.filesystem", "_StorageInfo", **place)

    def _append_tensor(self, tensor: Tensor) -> Instance:
        if (kind := (tensor.dtype, tensor.shape)) not in self._templates:
            self._templates[kind] = TorchTemplate(new_tensor(*kind, None))
        return self._append(self._templates[kind].segments(lambda _: tensor.content))

    def add(self, path: Path, value: Any, stacked_axes: int = 0) -> None:
        """Add a tensor, or anything that can be pickled.

        A loader reads whole chunks, so a stack of layers or experts gets one for each.
        """
        key = ".".join(map(str, path))
        self._paths[key] = path
        if not isinstance(value, Tensor):
            self._described[key] = Instance(Global(_TYPES, "BytesStorageMetadata"), how="new")
            self._chunks[key] = [(None, self._append(torch_file(value)))]
            self.share(path, key)
            return
        sizes: Shape = (1,) * stacked_axes + value.shape[stacked_axes:]
        chunks, shape, self._chunks[key] = [], new_shape(sizes), []
        for leading in product(*map(range, value.shape[:stacked_axes])):
            piece, offsets = value, new_shape(leading + (0,) * (len(sizes) - stacked_axes))
            for axis, at in enumerate(leading):
                piece = piece.narrow(axis, at, 1)
            chunks.append(new_object(_TYPES, "ChunkStorageMetadata", offsets=offsets, sizes=shape))
            self._chunks[key].append((offsets, self._append_tensor(piece)))
        self._described[key] = new_object(
            _TYPES,
            "TensorStorageMetadata",
            properties=_properties(value),
            size=new_shape(value.shape),
            chunks=chunks,
        )
        self.share(path, key)

    def share(self, path: Path, stored: str) -> None:
        """Give the value of the key `stored` another path too, at no cost in bytes."""
        key = ".".join(map(str, path))
        self._paths[key], self._described[key] = path, self._described[stored]
        for number, (offsets, place) in enumerate(self._chunks[stored]):
            where = {"index": number, "offset": offsets} if offsets else {"index": None}
            self._places[new_object(_TYPES, "MetadataIndex", fqn=key, **where)] = place

    def finish(self, *, with_paths: bool = True) -> OutputFiles:
        metadata = new_object(
            _TYPES,
            "Metadata",
            state_dict_metadata=self._described,
            planner_data=self._paths if with_paths else None,
            storage_data=self._places,
            storage_meta=None,
            version="1.0.0",
            **({NOTES: self.notes} if self.notes else {}),
        )
        files = OutputFiles(self._outputs, [], rivals=["__*.metadata"])
        files.add_marker(METADATA_FILE, write_pickle(metadata))
        return files
