"""The weights alone: under their own names, as a model to publish, or as an adapter."""

from dataclasses import replace

from shardmill_workers.checkpoint.architectures.prefixes import (
    strip_prefix,
)
from shardmill_workers.checkpoint.containers.named_weights import weights_only
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.weight_files import (
    Export,
    add_model,
    export_of,
)
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import name_some

LACKS_FROZEN = (
    "the checkpoint was saved without its frozen parameters (exclude_frozen_parameters), "
    "so the output lacks them too; load it over the base model"
)


def own_weights(state: TrainingState, request: ConvertRequest) -> Export:
    """Under the checkpoint's own names, less a prefix."""
    dropped = {p.name for p in state.parameters if request.trainable_only and p.role != "trained"}
    export = export_of(state, request)
    tensors = {name: tensor for name, tensor in export.tensors.items() if name not in dropped}
    aliases = {name: stored for name, stored in export.aliases.items() if stored in tensors}
    names = strip_prefix([*tensors, *aliases], request.strip_prefix)
    return Export(
        {names[name]: tensor for name, tensor in tensors.items()},
        {names[name]: names[stored] for name, stored in aliases.items()},
    )


def _add_own_weights(files: OutputFiles, state: TrainingState, request: ConvertRequest) -> Export:
    export = own_weights(state, request)
    add_model(files, export, request)
    if state.excludes_frozen and not request.trainable_only:
        files.warnings.append(LACKS_FROZEN)
    buffers = state.named("buffer")
    if request.trainable_only and buffers:
        files.warnings.append(f"--trainable-only left out buffers too: {name_some(buffers, 3)}")
    if request.model:
        files.warnings.append("--model has no effect on plain weights; --format hf uses it")
    return export


def _is_adapter(state: TrainingState, request: ConvertRequest, is_bundle: bool) -> bool:
    # Without its frozen weights, a PEFT run is of use only as an adapter.
    if request.merge_lora or not (is_bundle or request.trainable_only or state.excludes_frozen):
        return False
    from shardmill_workers.checkpoint.frameworks.huggingface.adapters import is_peft_run

    return is_peft_run(state)


async def write_weights(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    state, is_bundle = source.state, request.bundle or request.format == "hf"
    files = OutputFiles([], [], bundle="model" if is_bundle else None)
    is_adapter = _is_adapter(state, request, is_bundle)
    if is_adapter or is_bundle or request.merge_lora:
        from shardmill_workers.checkpoint.frameworks.huggingface import model_writing

        add = model_writing.add_peft_run if is_adapter else model_writing.add_published
        export, left_out = await add(files, source, request, reader)
    else:
        export, left_out = _add_own_weights(files, state, request), state.left_out
    files.rivals = ["adapter_model.*", "adapter_config.json", "model*.safetensors*"]
    if request.format == "torch" or is_adapter:
        files.rivals.append("pytorch_model*.bin*")
    files.result |= {
        "tensors": len(export.tensors),
        "adapter": is_adapter,
        "weight_bytes": sum(tensor.nbytes for tensor in export.tensors.values()),
    }
    files.holds = replace(weights_only(export.tensors, export.aliases), left_out=left_out)
    return files
