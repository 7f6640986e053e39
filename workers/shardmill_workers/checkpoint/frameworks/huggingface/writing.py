"""The weights alone, as safetensors or torch files named the way transformers and peft expect."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardmill_workers import storage
from shardmill_workers.checkpoint.architectures.prefixes import strip_prefix, without_prefix
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.safetensors_file import safetensors_file
from shardmill_workers.checkpoint.containers.state_dicts import weights_only
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import (
    adapter_names,
    are_megatrons,
)
from shardmill_workers.checkpoint.frameworks.huggingface.publishing import (
    as_published,
    config_bytes,
)
from shardmill_workers.checkpoint.frameworks.huggingface.reading import ADAPTER_STEM, FILE_NAMES
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.errors import name_some
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.sizes import parse_size
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import is_allowed
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output, Segment

_DEFAULT_SHARD_SIZE = "5GB"
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Export:
    tensors: dict[str, Tensor]
    aliases: dict[str, str]


def select_weights(model: TrainingState, request: ConvertRequest) -> Export:
    """Under the model's own names, less a prefix."""
    left_out = ("frozen",) if request.is_drop_in else ("frozen", "buffer")
    chosen = [p for p in model.parameters if not request.trainable_only or p.role not in left_out]
    dtype = request.weight_type
    tensors = {
        p.name: p.weight.cast(dtype, p.name) if dtype else p.weight.widened() for p in chosen
    }
    aliases = {name: stored for name, stored in model.aliases.items() if stored in tensors}
    names = strip_prefix([*tensors, *aliases], request.strip_prefix)
    return Export(
        {names[name]: tensor for name, tensor in tensors.items()},
        {names[name]: names[stored] for name, stored in aliases.items()},
    )


def select_adapter(model: TrainingState, request: ConvertRequest) -> Export | None:
    whole = select_weights(model, replace(request, strip_prefix=None, trainable_only=False))
    if model.is_adapter:
        return whole
    tensors = whole.tensors | {name: whole.tensors[to] for name, to in whole.aliases.items()}
    names = adapter_names(model.named("trained"), tensors)
    if names is None or request.is_drop_in:
        return None
    return Export({key: tensors[name] for name, key in names.items()}, {})


def _shards(export: Export, limit: int) -> list[Export]:
    shards, size = [Export({}, {})], 0
    for name, tensor in export.tensors.items():
        if shards[-1].tensors and size + tensor.content.size > limit:
            shards.append(Export({}, {}))
            size = 0
        shards[-1].tensors[name] = tensor
        size += tensor.content.size
    homes = {name: shard for shard in shards for name in shard.tensors}
    for name, stored in export.aliases.items():
        homes[stored].aliases[name] = stored
    return shards


def _safetensors_file(shard: Export) -> list[Segment]:
    return safetensors_file(shard.tensors, {**shard.aliases, "format": "pt"})


def _torch_file(shard: Export) -> list[Segment]:
    tree = Ordered((name, pickled(tensor)) for name, tensor in shard.tensors.items())
    tree.update((name, tree[stored]) for name, stored in shard.aliases.items())
    return torch_file(tree)


def _add_files(
    product: OutputFiles, name: str, shards: list[Export], request: ConvertRequest
) -> None:
    extension = FILE_NAMES[request.format][1]
    write = _torch_file if request.format == "torch" else _safetensors_file
    if len(shards) == 1:
        product.outputs.append(Output(name + extension, write(shards[0])))
        product.markers.append(name + extension)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{name}-{number:05d}-of-{len(shards):05d}{extension}"
        product.outputs.append(Output(file, write(shard)))
        keys = [*shard.tensors, *(shard.aliases if request.format == "torch" else ())]
        weight_map |= dict.fromkeys(keys, file)
    total = sum(tensor.content.size for shard in shards for tensor in shard.tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    product.add_marker(f"{name}{extension}.index.json", text.encode())


def _warnings(model: TrainingState, request: ConvertRequest, is_adapter: bool) -> Iterator[str]:
    if model.excludes_frozen and not request.trainable_only and not model.is_adapter:
        yield (
            "the checkpoint was saved without its frozen parameters (exclude_frozen_parameters), "
            "so the output lacks them too; load it over the base model"
        )
    buffers = model.named("buffer")
    if request.trainable_only and buffers and not (is_adapter or request.is_drop_in):
        yield f"--trainable-only left out buffers too: {name_some(buffers, 3)}"
    if are_megatrons(parameter.name for parameter in model.parameters):
        yield (
            "the names are Megatron's, which transformers will not load; "
            "map them with the conversion script of the model's architecture"
        )


async def _add_adapter_config(product: OutputFiles, source: Source, reader: Reader) -> None:
    """Its `lora_alpha` is nowhere in the checkpoint, and a guess would scale the adapter wrong."""
    location = locations.join(source.home, _ADAPTER_CONFIG)
    if is_allowed(location) and (file := await storage.stat(location)):
        product.add_side_file(_ADAPTER_CONFIG, reader.whole_file(file))
    else:
        product.warnings.append(
            f"{source.home} has no {_ADAPTER_CONFIG}, which peft needs beside the adapter; "
            "write the run's own with LoraConfig(...).save_pretrained(DST)"
        )


def _write_model(source: Source, request: ConvertRequest) -> OutputFiles:
    state = without_prefix(source.state, request.strip_prefix)
    state, dtype = as_published(state, request.dtype is None), request.weight_type
    tensors = {p.name: p.weight.cast(dtype or p.weight.dtype, p.name) for p in state.parameters}
    product = OutputFiles([], [], bundle="model", rivals=["adapter_*", "model*.safetensors*"])
    limit = parse_size(request.max_shard_size or _DEFAULT_SHARD_SIZE, "max_shard_size")
    _add_files(product, "model", _shards(Export(tensors, {}), limit), request)
    config = {**(state.config or {}), "dtype": next(iter(tensors.values())).dtype.name}
    if config != source.state.config:
        product.add_side_file("config.json", Constant(config_bytes(config)))
    product.result = {"tensors": len(tensors), "adapter": False}
    product.result["weight_bytes"] = sum(tensor.nbytes for tensor in tensors.values())
    product.holds = replace(weights_only(tensors, {}), left_out=state.left_out)
    return product


async def write_weights(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    if request.format == "hf":
        return _write_model(source, request)
    product, model = OutputFiles([], [], bundle="model" if request.bundle else None), source.state
    # Without its frozen weights, a LoRA run is of use only as an adapter.
    wants_adapter = request.trainable_only or model.excludes_frozen
    adapter = select_adapter(model, request) if wants_adapter else None
    if adapter:
        _add_files(product, ADAPTER_STEM, [adapter], request)  # peft reads no shards
    export = adapter
    if export is None or not (request.trainable_only or model.is_adapter):
        export = select_weights(model, request)
        if request.is_drop_in and request.format == "safetensors":  # as the script does
            twice = {name: export.tensors[stored] for name, stored in export.aliases.items()}
            export = Export(export.tensors | twice, {})
        limit = parse_size(request.max_shard_size or _DEFAULT_SHARD_SIZE, "max_shard_size")
        _add_files(product, FILE_NAMES[request.format][0], _shards(export, limit), request)
    product.rivals = ["adapter_model.*", "adapter_config.json", "model*.safetensors*"]
    if request.format == "torch" or adapter:
        product.rivals.append("pytorch_model*.bin*")
    product.result = {"tensors": len(export.tensors), "adapter": adapter is not None}
    product.result["weight_bytes"] = sum(t.content.size for t in export.tensors.values())
    product.warnings = list(_warnings(model, request, adapter is not None))
    product.holds = replace(weights_only(export.tensors, export.aliases), left_out=model.left_out)
    if adapter:
        await _add_adapter_config(product, source, reader)
    return product
