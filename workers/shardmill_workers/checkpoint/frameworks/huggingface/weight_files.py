"""Named tensors as safetensors or torch files, cut and named as transformers expects."""

import json
from typing import NamedTuple

from shardmill_workers.checkpoint.architectures.quantized import quantized_names
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.safetensors_file import safetensors_file
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import FILE_NAMES
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.sizes import parse_size
from shardmill_workers.transfer.outputs import Output, Segment

_DEFAULT_SHARD_SIZE = "5GB"


class Export(NamedTuple):
    tensors: dict[str, Tensor]
    aliases: dict[str, str]

    def untied(self) -> "Export":
        """With a tied tensor under each of its names."""
        return Export(self.tensors | {n: self.tensors[to] for n, to in self.aliases.items()}, {})


def export_of(state: TrainingState, request: ConvertRequest, *, is_typed: bool = False) -> Export:
    """In the request's type. With `is_typed`, each `model_dtype` already accounts for `--dtype`."""
    packed, asked = quantized_names(state), request.weight_type

    def cast(parameter: Parameter) -> Tensor:
        weight, own = parameter.weight, parameter.model_dtype
        if parameter.name in packed:
            return weight
        if asked is None and request.format != "hf":
            return weight.widened()
        dtype = own if asked is None or (is_typed and own) else asked
        return weight.cast(dtype, parameter.name) if dtype and dtype.is_float else weight

    tensors = {parameter.name: cast(parameter) for parameter in state.parameters}
    return Export(tensors, {name: to for name, to in state.aliases.items() if to in tensors})


def _shards(export: Export, limit: int) -> list[Export]:
    shards, size = [Export({}, {})], 0
    for name, tensor in export.tensors.items():
        if shards[-1].tensors and size + tensor.nbytes > limit:
            shards.append(Export({}, {}))
            size = 0
        shards[-1].tensors[name] = tensor
        size += tensor.nbytes
    homes = {name: shard for shard in shards for name in shard.tensors}
    for name, stored in export.aliases.items():
        homes[stored].aliases[name] = stored
    return shards


def _segments(shard: Export, format: str) -> list[Segment]:
    if format != "torch":
        twins = {} if format == "hf" else shard.aliases
        return safetensors_file(shard.tensors, {**twins, "format": "pt"})
    tree = Ordered((name, pickled(tensor)) for name, tensor in shard.tensors.items())
    tree.update((name, tree[stored]) for name, stored in shard.aliases.items())
    return torch_file(tree)


def add_file(files: OutputFiles, stem: str, export: Export, format: str) -> None:
    """One that the consumer loads nothing without."""
    files.outputs.append(Output(stem + FILE_NAMES[format][1], _segments(export, format)))
    files.markers.append(files.outputs[-1].name)


def add_side_weights(files: OutputFiles, stem: str, export: Export) -> None:
    """Always as safetensors, which `verify` can compare byte for byte."""
    files.side_files.append(Output(f"{stem}.safetensors", _segments(export, "safetensors")))
    files.outputs.append(files.side_files[-1])


def add_model(files: OutputFiles, export: Export, request: ConvertRequest) -> None:
    stem, extension = FILE_NAMES[request.format]
    limit = parse_size(request.max_shard_size or _DEFAULT_SHARD_SIZE, "max_shard_size")
    if len(shards := _shards(export, limit)) == 1:
        add_file(files, stem, export, request.format)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}{extension}"
        files.outputs.append(Output(file, _segments(shard, request.format)))
        keys = [*shard.tensors, *(shard.aliases if request.format == "torch" else ())]
        weight_map |= dict.fromkeys(keys, file)
    total = sum(tensor.nbytes for tensor in export.tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    files.add_marker(f"{stem}{extension}.index.json", text.encode())
