"""Describes a checkpoint from its metadata, as far as the files that are there allow."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.config import Config
from shardmill_workers.checkpoint.description import WEIGHT, Checkpoint, plain_settings
from shardmill_workers.checkpoint.files import Reader, interpreting
from shardmill_workers.checkpoint.folder import MissingFilesError, TagFolder
from shardmill_workers.checkpoint.layouts import describe
from shardmill_workers.checkpoint.layouts.patterns import read_user_patterns
from shardmill_workers.checkpoint.merging import Model, merge, shard_parameters
from shardmill_workers.checkpoint.opening import find_source
from shardmill_workers.checkpoint.requests import ConvertRequest, Format, InspectRequest
from shardmill_workers.checkpoint.targets import write_merged
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.targets.zero import write_zero
from shardmill_workers.checkpoint.tensors import as_number
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.pipeline.plan import FinishedPlan, Plan
from shardmill_workers.storage import locations

_FIELDS = (
    *("layout", "stage", "dp", "tp", "pp", "ep", "deepspeed_version", "step", "optimizer"),
    *("parameters", "trained_parameters", "frozen_parameters", "tensor_count", "padding"),
    *("frozen", "buffers", "tied", "excludes_frozen", "outputs"),
)
_OPTIMIZERS = {"exp_avg_sq": "Adam", "momentum_buffer": "SGD", "sum": "Adagrad"}
_MOST_TENSORS_LAID_OUT = 2000
_MOST_RANKS_LAID_OUT = 64


def _plain(value: Any) -> Any:
    """As JSON can hold it; None for the rest."""
    value = as_number(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:16] if not isinstance(item, list | tuple)]
    if isinstance(value, float):
        return (
            (int(value) if value.is_integer() and value > 1 else value)
            if math.isfinite(value)
            else None
        )
    return (
        value
        if isinstance(value, str | bool) or (type(value) is int and abs(value) < 1 << 63)
        else None
    )


def _optimizer(checkpoint: Checkpoint, model: Model) -> dict[str, Any]:
    trained = [parameter for parameter in model.parameters if parameter.role == "trained"]
    states = sorted({state for parameter in trained for state in parameter.states} - {WEIGHT})
    name = checkpoint.config.get("optimizer", "type")
    if any(group.get("use_muon") for group in model.settings):
        name = "Muon"
    groups = [plain_settings(group).items() for group in model.settings]
    return {
        "name": _plain(name) or next((n for s, n in _OPTIMIZERS.items() if s in states), None),
        "step": _plain(checkpoint.optimizer_step),
        "states": states,
        "groups": [{str(key): _plain(value) for key, value in group} for group in groups],
    }


def _size(write: Callable[[], Product]) -> int | None:
    try:
        return write().size
    except UnsupportedError:
        return None


def _output_sizes(checkpoint: Checkpoint, model: Model | None, size: int) -> dict[str, int | None]:
    """Exact, by laying the files out; for large models, the tensors' bytes, to stay quick."""
    formats: tuple[Format, ...] = ("universal", "safetensors", "torch", "dcp")
    sizes: dict[str, int | None] = dict.fromkeys(formats)
    is_small = model is not None and len(model.parameters) <= _MOST_TENSORS_LAID_OUT
    if model is not None and is_small:
        for format in formats:
            request = ConvertRequest(
                source="", destination="", format=format, allow_loader_faults=format == "universal"
            )
            sizes[format] = _size(lambda: write_merged(checkpoint, model, request))  # noqa: B023
    elif model is not None:
        weights = sum(parameter.weight.widened().content.size for parameter in model.parameters)
        states = (t for p in model.parameters for state, t in p.states.items() if state != WEIGHT)
        whole = weights + sum(tensor.content.size for tensor in states)
        copied = sum(file.info.size for file in checkpoint.model_states)
        sizes = {
            "universal": whole + copied,
            "safetensors": weights,
            "torch": weights,
            "dcp": whole,
        }
    if is_small and checkpoint.dp <= _MOST_RANKS_LAID_OUT:
        return sizes | {
            "zero": _size(lambda: write_zero(checkpoint, checkpoint.dp, checkpoint.stage or 1))
        }
    return sizes | {"zero": size}


def _unmerged(checkpoint: Checkpoint) -> Model:
    """The slices of tensor-parallel rank 0, where nothing says how they join."""
    stages = range(0, len(checkpoint.shards), checkpoint.tp)
    parameters = {p.name: p for mp in stages for p in shard_parameters(checkpoint, mp)}
    first = checkpoint.shards[0]
    return Model(list(parameters.values()), first.aliases, first.optimizer.settings)


def _ranks(folder: TagFolder, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
    ranks = []
    for (mp, dp), file in sorted(folder.optimizer_files.items()):
        name = locations.name(file.location)
        optimizer = checkpoint.shards[mp].optimizer if checkpoint else None
        counts = {
            "elements": optimizer.held[name] if optimizer else None,
            "padding": optimizer.padding[name] if optimizer else None,
        }
        ranks.append({"mp": mp, "dp": dp, "file": name, "bytes": file.size, **counts})
    return ranks


def _contents(checkpoint: Checkpoint, model: Model, tensors: bool) -> dict[str, Any]:
    trained, frozen = (
        sum(p.numel for p in model.parameters if p.role == role) for role in ("trained", "frozen")
    )
    found = {
        **{key: getattr(checkpoint, key) for key in ("layout", "stage", "dp", "tp", "pp", "ep")},
        "optimizer": _optimizer(checkpoint, model),
        "parameters": trained + frozen,
        "trained_parameters": trained,
        "frozen_parameters": frozen,
        "tensor_count": len(model.parameters),
        "padding": sum(shard.optimizer.padding.total() for shard in checkpoint.shards),
        "frozen": model.named("frozen"),
        "buffers": model.named("buffer"),
        "tied": model.aliases,
        "excludes_frozen": checkpoint.excludes_frozen,
    }
    if tensors:
        found["tensors"] = [
            {
                "name": parameter.name,
                "shape": list(parameter.shape),
                "dtype": parameter.weight.dtype.name,
                "role": parameter.role,
                "states": [state for state in parameter.states if state != WEIGHT],
            }
            for parameter in model.parameters
        ]
    return found


def _stated(metadata: dict[str, Any]) -> dict[str, Any]:
    """What the model states alone say."""
    sizes = metadata.get("checkpoint_parallel_dimensions") or {}
    stated = {
        "deepspeed_version": metadata.get("ds_version"),
        "step": metadata.get("global_steps"),
        "stage": Config(metadata.get("ds_config")).zero("stage"),
        "dp": metadata.get("dp_world_size"),
        "tp": sizes.get("tp_degree"),
        "pp": sizes.get("pp_degree"),
    }
    return {key: _plain(value) for key, value in stated.items()}


async def _describe_whole(
    checkpoint: Checkpoint, request: InspectRequest, size: int, warnings: list[str]
) -> dict[str, Any]:
    warnings += checkpoint.warnings
    warnings += filter(None, {shard.optimizer.obstacle for shard in checkpoint.shards})
    model = None
    try:
        model = await merge(checkpoint, await read_user_patterns(request.tp_patterns))
    except UnsupportedError as error:
        warnings.append(f"{error}; the shapes and counts shown are those of one slice")
    return {
        **_stated(checkpoint.metadata),
        **_contents(checkpoint, model or _unmerged(checkpoint), request.tensors),
        "outputs": _output_sizes(checkpoint, model, size),
    }


async def plan_inspection(request: InspectRequest) -> Plan:
    found = await find_source(request.source, request.tag)
    folder, warnings, checkpoint = found.folder, found.warnings, None
    files = await storage.walk(folder.location) if folder.is_universal else folder.listing.files
    size = sum(file.size for file in files)
    result: dict[str, Any] = {"source": folder.location, **dict.fromkeys(_FIELDS)}
    try:
        checkpoint = await describe(folder, Reader())
    except MissingFilesError as error:
        missing = error.files
        warnings.append(str(error))
        with suppress(StopIteration):
            first = next(iter((folder.model_files or folder.stage3_model_files).values()))
            with interpreting(first.location):
                result |= _stated((await Reader().open(first)).tree)
    else:
        missing = checkpoint.absent
        with interpreting(folder.location):
            result |= await _describe_whole(checkpoint, request, size, warnings)
    result |= {
        "complete": not missing,
        "missing_files": missing,
        "files": len(files),
        "bytes": size,
    }
    return FinishedPlan(
        result=result | {"ranks": _ranks(folder, checkpoint)}, warnings=tuple(warnings)
    )
