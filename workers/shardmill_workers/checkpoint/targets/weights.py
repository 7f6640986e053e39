"""The weights alone, as safetensors or torch files named the way transformers and peft expect."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.folder import name_some
from shardmill_workers.checkpoint.merging import Model
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets import naming
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.tensors import Tensor, torch_file
from shardmill_workers.formats import safetensors
from shardmill_workers.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.sizes import parse_size
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output, Segment

FILE_NAMES = {"safetensors": ("model", ".safetensors"), "torch": ("pytorch_model", ".bin")}
ADAPTER_STEM = "adapter_model"
_DEFAULT_SHARD_SIZE = "5GB"
_DTYPES = {"fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}


@dataclass
class Export:
    tensors: dict[str, Tensor]
    aliases: dict[str, str]


def select_weights(model: Model, request: ConvertRequest) -> Export:
    """Under the model's own names, less a prefix."""
    left_out = ("frozen",) if request.is_drop_in else ("frozen", "buffer")
    chosen = [p for p in model.parameters if not request.trainable_only or p.role not in left_out]
    tensors = {
        p.name: p.weight.cast(_DTYPES[request.dtype], p.name)
        if request.dtype
        else p.weight.widened()
        for p in chosen
    }
    aliases = {name: stored for name, stored in model.aliases.items() if stored in tensors}
    names = naming.strip_prefix([*tensors, *aliases], request.strip_prefix)
    return Export(
        {names[name]: tensor for name, tensor in tensors.items()},
        {names[name]: names[stored] for name, stored in aliases.items()},
    )


def select_adapter(model: Model, request: ConvertRequest) -> Export | None:
    whole = select_weights(model, replace(request, strip_prefix=None, trainable_only=False))
    tensors = whole.tensors | {name: whole.tensors[to] for name, to in whole.aliases.items()}
    names = naming.adapter_names(model.named("trained"), tensors)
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
    # Widest first, so that every tensor is aligned.
    ordered = sorted(shard.tensors.items(), key=lambda item: -item[1].dtype.size)
    header = safetensors.write_header(
        ((name, tensor.dtype, tensor.shape) for name, tensor in ordered),
        {**shard.aliases, "format": "pt"},
    )
    return [Constant(header), *(tensor.content for _, tensor in ordered)]


def _torch_file(shard: Export) -> list[Segment]:
    tree = Ordered((name, tensor.pickled()) for name, tensor in shard.tensors.items())
    tree.update((name, tree[stored]) for name, stored in shard.aliases.items())
    return torch_file(tree)


def _add_files(product: Product, name: str, shards: list[Export], request: ConvertRequest) -> None:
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


def _warnings(
    checkpoint: Checkpoint, model: Model, request: ConvertRequest, is_adapter: bool
) -> Iterator[str]:
    if checkpoint.excludes_frozen and not request.trainable_only:
        yield (
            "the checkpoint was saved without its frozen parameters (exclude_frozen_parameters), "
            "so the output lacks them too; load it over the base model"
        )
    buffers = model.named("buffer")
    if request.trainable_only and buffers and not (is_adapter or request.is_drop_in):
        yield f"--trainable-only left out buffers too: {name_some(buffers, 3)}"
    if naming.are_megatrons(parameter.name for parameter in model.parameters):
        yield (
            "the names are Megatron's, which transformers will not load; "
            "map them with the conversion script of the model's architecture"
        )


def write_weights(checkpoint: Checkpoint, model: Model, request: ConvertRequest) -> Product:
    product = Product([], [])
    # Without its frozen weights, a LoRA run is of use only as an adapter.
    wants_adapter = request.trainable_only or checkpoint.excludes_frozen
    adapter = select_adapter(model, request) if wants_adapter else None
    if adapter:
        _add_files(product, ADAPTER_STEM, [adapter], request)  # peft reads no shards
    export = adapter
    if export is None or not request.trainable_only:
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
    product.warnings = list(_warnings(checkpoint, model, request, adapter is not None))
    return product
