"""From a source to the files of a format, for every job that needs them."""

import json
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import without_prefix
from shardmill_workers.checkpoint.containers.folder import Folder, MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.model_files import find_model_files, read_model_files
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
)
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.jobs.frameworks import writer_of
from shardmill_workers.checkpoint.jobs.provenance import is_first_layout, read_record
from shardmill_workers.checkpoint.jobs.sources import refuse_unchosen_engine
from shardmill_workers.checkpoint.requests import WEIGHT_FORMATS, ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.storage.scope import is_allowed


def wanted_for(request: ConvertRequest, patterns: dict[str, Any] | None) -> Wanted:
    return Wanted(
        optimizer=request.format not in WEIGHT_FORMATS,
        whole_tensors=request.format != "zero",
        dtype=request.weight_type,
        model_key=request.model_key,
        tp_patterns=patterns,
    )


def _needs_model(source: Source, request: ConvertRequest) -> bool:
    if request.format in ("safetensors", "torch"):
        return bool(request.bundle or request.merge_lora or request.model)
    is_native = "stage" in source.facts and request.format in ("universal", "zero")
    return not is_native or (source.state.naming == "titan" and bool(request.model))


async def _with_model(source: Source, request: ConvertRequest) -> Source:
    if request.model:
        files = await find_model_files(request.model)
        source.state.signature.append(json.dumps(files.config, sort_keys=True))
    else:
        files = await read_model_files(source.model_folder)
    return replace(source, state=replace(source.state, config=files.config), model_files=files)


async def _as_live_model(source: Source, request: ConvertRequest) -> TrainingState:
    """DeepSpeed, FSDP and verl train a transformers model, under the names it has in memory."""
    from shardmill_workers.checkpoint.architectures.translation import as_saved_model, from_saved
    from shardmill_workers.checkpoint.frameworks.huggingface.fitting import as_live_model

    state = source.state
    if state.naming == "megatron" or (state.naming == "titan" and request.model):
        state, model = as_saved_model(state)
        return from_saved(state, model, "live")
    return await as_live_model(state) if source.facts["layout"] == "folder" else state


def _require_masters(source: Source, request: ConvertRequest) -> None:
    dtype = request.weight_type
    if source.facts["layout"] == "weights" and (
        dtype.size > 2 if dtype else request.format != "hf"
    ):
        raise MissingFilesError(
            source.folder.location,
            source.state.absent,
            "the fp32 weights were in them; --dtype bf16 or fp16 exports the model's own",
        )


def _refuse_model_beside_adapter(source: Source) -> None:
    """`from_pretrained` would add the adapter, which the weights may or may not hold already."""
    files = source.folder.files
    adapters = [name for name in files if name.startswith(f"{ADAPTER_STEM}.")]
    if source.facts["layout"] == "folder" and adapters and ADAPTER_CONFIG in files:
        raise UnsupportedError(
            f"{source.folder.title} holds both a model and an adapter, {adapters[0]}; move the "
            f"adapter and {ADAPTER_CONFIG} to a folder of their own, and convert the model, or "
            "that folder with --merge-lora and --model"
        )


async def _translated(source: Source, request: ConvertRequest) -> Source:
    state = source.state
    if state.no_tensors and request.format != "zero":
        raise UnsupportedError(state.no_tensors)
    if state.no_untrained and not request.trainable_only:
        raise UnsupportedError(state.no_untrained)
    _require_masters(source, request)
    _refuse_model_beside_adapter(source)
    await refuse_unchosen_engine(request, source.folder)
    if not _needs_model(source, request):
        return source
    source = await _with_model(source, request)
    if request.format in WEIGHT_FORMATS:
        return source
    source = replace(source, state=without_prefix(source.state, request.strip_prefix))
    return (
        source
        if request.format == "megatron"
        else replace(source, state=await _as_live_model(source, request))
    )


async def produce(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    """What else the output rests on, such as a base model, is added to the source's signature."""
    with blame_file(source.folder.title):
        source = await _translated(source, request)
        files = await writer_of(request.format).write(source, request, reader)
    files.holds = files.holds or source.state
    if source.state.naming == "titan" and request.format not in (*WEIGHT_FORMATS, "megatron"):
        files.warnings.append(
            "the tensors keep torchtitan's names; for a transformers model's, give --model"
        )
    if files.bundle:
        from shardmill_workers.checkpoint.jobs.bundles import complete_bundle

        await complete_bundle(files, source, request.destination, reader)
    return files


async def reproduce(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    """For `verify`: what the output in the request's destination should hold."""
    from shardmill_workers.checkpoint.frameworks.huggingface.first_layout import first_layout

    record = await read_record(request.destination)
    if record is None or not is_first_layout(record) or request.format not in WEIGHT_FORMATS:
        return await produce(source, request, reader)
    source = await _translated(source, request)
    files = first_layout(source.state, request, bool(record["result"].get("adapter")))
    for name, file in (
        (await Folder.read(source.home)).files.items() if is_allowed(source.home) else ()
    ):
        if name in record["files"] and not name.endswith((".safetensors", ".bin", "index.json")):
            files.add_side_file(name, reader.whole_file(file))
    return files
