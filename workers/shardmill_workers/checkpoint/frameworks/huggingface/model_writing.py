"""Weights that need to know their model: as `save_pretrained` writes them, or as an adapter."""

from shardmill_workers.checkpoint.architectures.prefixes import (
    are_value_heads,
)
from shardmill_workers.checkpoint.architectures.quantized import quantized_names
from shardmill_workers.checkpoint.containers.model_files import CONFIG_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import peft_run
from shardmill_workers.checkpoint.frameworks.huggingface.publishing import (
    as_published,
    config_bytes,
    true_config,
)
from shardmill_workers.checkpoint.frameworks.huggingface.weight_files import (
    Export,
    add_model,
    add_side_weights,
    export_of,
)
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.transfer.content import Constant

_VALUE_HEAD_STEM, _HEADS_STEM = "value_head", "extra_weights"


def _add_heads(files: OutputFiles, heads: TrainingState, request: ConvertRequest) -> None:
    if names := [parameter.name for parameter in heads.parameters]:
        stem = _VALUE_HEAD_STEM if are_value_heads(names) else _HEADS_STEM
        add_side_weights(files, stem, export_of(heads, request))
        files.warnings.append(
            f"no part of the model, and so in {stem}.safetensors: {name_some(names, 4)}"
        )


def _require_publishable(source: Source, state: TrainingState, request: ConvertRequest) -> None:
    if request.trainable_only and (frozen := state.named("frozen")):
        raise UnsupportedError(
            f"--trainable-only would leave out {name_some(frozen, 3)}, which from_pretrained "
            "would fill at random; use it with --format safetensors, without --bundle"
        )
    config = state.config or {}
    if state.config is None and state.naming == "own" and request.format == "hf":
        raise UnsupportedError(
            f"{source.model_folder} has no {CONFIG_FILE}; give the model's folder or name with "
            "--model, or use --format safetensors for the weights alone"
        )
    if request.model and config.get("quantization_config") and not quantized_names(state):
        raise UnsupportedError(
            f"{request.model} (--model) is quantized, but the checkpoint's weights are not; "
            "give the unquantized model"
        )


async def add_published(
    files: OutputFiles, source: Source, request: ConvertRequest, reader: Reader
) -> tuple[Export, list[str]]:
    state, heads, prefix = source.state, TrainingState([]), request.strip_prefix
    if request.merge_lora:
        from shardmill_workers.checkpoint.frameworks.huggingface.lora_merge import merge_lora

        (state, heads), prefix = await merge_lora(source, request, reader), None
    _require_publishable(source, state, request)
    is_saved = source.facts["layout"] == "folder"
    published = await as_published(state, prefix, request.weight_type, is_saved=is_saved)
    model = published.model
    export = export_of(model, request, is_typed=True)
    if not published.classes and (model.config or {}).get("tie_word_embeddings") is False:
        export = export.untied()
    add_model(files, export, request)
    _add_heads(files, TrainingState(heads.parameters + published.heads.parameters), request)
    found = source.model_files.config if source.model_files else None
    is_round_trip = state.naming == "megatron" and model.config == found
    config = true_config(published, export.tensors, fills_gaps=not is_round_trip)
    if files.bundle and config is not None and config != found:
        files.add_side_file(CONFIG_FILE, Constant(config_bytes(config)))
    if state.excludes_frozen and not published.classes:
        raise UnsupportedError(
            "the checkpoint was saved without its frozen parameters, so it is no whole "
            "model; --format safetensors, without --bundle, gives what it has"
        )
    if config is not None and not published.classes:
        files.warnings.append(
            "the model has code of its own, or is newer than transformers, so its weights keep "
            "their names and were not checked against its config"
        )
    return export, model.left_out


async def add_peft_run(
    files: OutputFiles, source: Source, request: ConvertRequest, reader: Reader
) -> tuple[Export, list[str]]:
    from shardmill_workers.checkpoint.frameworks.huggingface.adapter_writing import add_adapters

    run = peft_run(source.state, request.strip_prefix)
    export, run = await add_adapters(files, source, run, request, reader)
    _add_heads(files, run.heads, request)
    return export, run.left_out
