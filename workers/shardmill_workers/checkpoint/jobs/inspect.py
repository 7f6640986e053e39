"""Describes a checkpoint from its metadata, as far as the files that are there allow."""

import math
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import read_user_patterns
from shardmill_workers.checkpoint.frameworks.interface import Wanted
from shardmill_workers.checkpoint.jobs.producing import produce
from shardmill_workers.checkpoint.jobs.sources import Opened, find_source, read_found
from shardmill_workers.checkpoint.requests import (
    WEIGHT_FORMATS,
    ConvertRequest,
    Format,
    InspectRequest,
)
from shardmill_workers.checkpoint.state import WEIGHT, TrainingState, plain_settings
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import FinishedPlan, Plan

_FIELDS = (
    *("layout", "stage", "dp", "tp", "pp", "ep", "deepspeed_version", "step", "optimizer"),
    *("parameters", "trained_parameters", "frozen_parameters", "tensor_count", "padding"),
    *("frozen", "buffers", "tied", "excludes_frozen", "outputs"),
)
_OPTIMIZERS = {"exp_avg_sq": "Adam", "momentum_buffer": "SGD", "sum": "Adagrad"}
_SIZED_FORMATS: tuple[Format, ...] = ("universal", "safetensors", "torch", "dcp", "zero")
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


def _optimizer(state: TrainingState, stated_name: Any) -> dict[str, Any]:
    states = sorted({name for p in state.having("trained") for name in p.states} - {WEIGHT})
    name = "Muon" if any(group.get("use_muon") for group in state.groups) else _plain(stated_name)
    groups = [plain_settings(group).items() for group in state.groups]
    return {
        "name": name or next((n for s, n in _OPTIMIZERS.items() if s in states), None),
        "step": _plain(state.optimizer_step),
        "states": states,
        "groups": [{str(key): _plain(value) for key, value in group} for group in groups],
    }


async def _output_size(opened: Opened, format: Format, ranks: int) -> int | None:
    """Exact, by laying the files out; for large models, the tensors' bytes, to stay quick."""
    state, is_zero = opened.source.state, format == "zero"
    if len(state.parameters) > _MOST_TENSORS_LAID_OUT or (is_zero and ranks > _MOST_RANKS_LAID_OUT):
        tensors = (
            t
            for p in state.parameters
            for n, t in p.states.items()
            if n == WEIGHT or format not in WEIGHT_FORMATS
        )
        return sum(
            tensor.numel * max(tensor.dtype.size, 4 * tensor.dtype.is_float) for tensor in tensors
        )
    request = ConvertRequest(
        source="",
        destination="",
        format=format,
        dp=ranks if is_zero else None,
        stage=1 if is_zero and opened.source.facts.get("stage") == 0 else None,
        allow_loader_faults=format == "universal",
    )
    try:
        return (await produce(opened.source, request, opened.reader)).size
    except ShardmillError:
        return None


def _tensors(state: TrainingState) -> list[dict[str, Any]]:
    return [
        {
            "name": parameter.name,
            "shape": list(parameter.shape),
            "dtype": parameter.weight.dtype.name,
            "role": parameter.role,
            "states": [name for name in parameter.states if name != WEIGHT],
        }
        for parameter in state.parameters
    ]


def _facts(stated: dict[str, Any]) -> dict[str, Any]:
    """Much of it comes straight from a pickle."""
    plain = {key: _plain(value) for key, value in stated.items() if key in _FIELDS}
    return plain | {"ranks": stated.get("ranks", [])}


async def _describe(opened: Opened) -> dict[str, Any]:
    state, facts = opened.source.state, opened.source.facts
    opened.warnings.extend(filter(None, (state.no_optimizer, state.no_untrained)))
    if state.no_tensors:
        opened.warnings.append(f"{state.no_tensors}; the shapes and counts are those of one slice")
    trained, frozen = (sum(p.numel for p in state.having(role)) for role in ("trained", "frozen"))
    ranks = facts.get("dp") or len(facts.get("ranks", ())) or 1
    return {
        "padding": 0,
        **_facts(facts),
        "step": _plain(state.step),
        "optimizer": _optimizer(state, facts.get("optimizer_name")),
        "parameters": trained + frozen,
        "trained_parameters": trained,
        "frozen_parameters": frozen,
        "tensor_count": len(state.parameters),
        "frozen": state.named("frozen"),
        "buffers": state.named("buffer"),
        "tied": state.aliases,
        "excludes_frozen": state.excludes_frozen,
        "outputs": {format: await _output_size(opened, format, ranks) for format in _SIZED_FORMATS},
    }


async def plan_inspection(request: InspectRequest) -> Plan:
    found, patterns = await find_source(request), await read_user_patterns(request.tp_patterns)
    folder, warnings = found.folder, found.warnings
    is_flat = folder.chosen or any(name.endswith("optim_states.pt") for name in folder.files)
    files = folder.listing.files if is_flat else await storage.walk(folder.location)
    result: dict[str, Any] = {
        "source": folder.title,
        "framework": found.framework.name,
        **dict.fromkeys(_FIELDS),
    }
    try:
        opened = await read_found(found, Wanted(model_key=request.model_key, tp_patterns=patterns))
    except MissingFilesError as error:
        missing = error.files
        warnings.append(str(error))
        result |= _facts(await found.framework.describe_incomplete(folder))
    else:
        with blame_file(folder.title):
            result |= await _describe(opened)
        missing, warnings = opened.source.state.absent, opened.warnings
        result |= {"tensors": _tensors(opened.source.state)} if request.tensors else {}
    sizes = {"files": len(files), "bytes": sum(file.size for file in files)}
    result |= {"complete": not missing, "missing_files": missing, **sizes}
    return FinishedPlan(result=result, warnings=tuple(warnings))
