"""Makes a Megatron run of another framework's state."""

from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.megatron_building import arguments_of
from shardmill_workers.checkpoint.architectures.megatron_names import stacked
from shardmill_workers.checkpoint.architectures.translation import as_saved_model, from_saved
from shardmill_workers.checkpoint.frameworks.megatron.run_settings import RunSettings
from shardmill_workers.checkpoint.state import (
    ADAM_STATES,
    STEP,
    WEIGHT,
    Parameter,
    TrainingState,
    plain_settings,
)
from shardmill_workers.checkpoint.tensor import Tensor, zeros
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import FLOAT32

_ROUTER_BIAS = "e_score_correction_bias"


def _unlike_adam(group: dict[str, Any]) -> list[str]:
    """Some have Adam's moments, but another update. Of torch's, only Adam has `amsgrad`."""
    odd = [key for key in ("maximize", "momentum_decay") if as_number(group.get(key))]
    is_radam = "differentiable" in group and "amsgrad" not in group
    return odd or ["RAdam's settings"] * is_radam


def _as_trained(state: TrainingState, warnings: list[str]) -> TrainingState:
    """Megatron's loader wants Adam's moments of every parameter, and one count of steps."""
    trained = [p for p in state.having("trained") if set(p.states) != {WEIGHT}]
    if odd := next((p for p in trained if set(p.states) != {WEIGHT, *ADAM_STATES}), None):
        raise UnsupportedError(
            f"Megatron resumes only Adam, but {odd.name} has {name_some(odd.states)}; "
            "export it with --format hf, and convert that"
        )
    if odd_settings := sorted({key for group in state.groups for key in _unlike_adam(group)}):
        raise UnsupportedError(
            f"Megatron resumes only Adam, but this optimizer has {name_some(odd_settings)}; "
            "export it with --format hf, and convert that"
        )
    if len(steps := {as_number(p.scalars.get(STEP, state.step)) for p in trained}) != 1:
        raise UnsupportedError(
            f"Megatron counts one step for all parameters, but these have {len(steps)} counts; "
            "export it with --format hf, and convert that"
        )
    parameters, idle, step = [], [], {STEP: int(steps.pop() or 0)}
    for p in state.parameters:
        if not p.name.endswith(_ROUTER_BIAS):
            idle += [] if len(p.states) > 1 else [p.name]
            widened = p.viewed(Tensor.widened).states
            states = dict.fromkeys((WEIGHT, *ADAM_STATES), zeros(FLOAT32, p.shape)) | widened
            p = replace(p, states=states, scalars=step, role="trained")
        parameters.append(p)
    if idle:
        warnings.append(f"{name_some(idle)} were not trained; Megatron trains them unless frozen")
    return replace(state, parameters=parameters)


def _groups(state: TrainingState, has_new_rate: bool, warnings: list[str]) -> list[dict[str, Any]]:
    """Megatron has one rate, and decays all but the vectors."""
    members = [p for p in state.having("trained") if p.group is not None]
    used = [plain_settings(state.groups[n]) for n in sorted({p.group or 0 for p in members})]
    for key in ("betas", "eps"):
        if len({repr(group.get(key)) for group in used}) > 1:
            raise UnsupportedError(f"the groups differ in {key}, of which Megatron has only one")
    first, decay = used[0], max(group.get("weight_decay", 0.0) for group in used)

    def is_decayed_alike(p: Parameter) -> bool:
        own = as_number(state.groups[p.group or 0].get("weight_decay", 0.0))
        return bool(own == decay * (len(p.shape) > 1))

    if others := [p.name for p in members if not is_decayed_alike(p)]:
        warnings.append(f"Megatron decays all matrices and no vectors, unlike {name_some(others)}")
    if len({group.get("lr") for group in used}) > 1 and not has_new_rate:
        raise UnsupportedError(
            "the groups have different rates, and Megatron has one for all; choose it with --lr"
        )
    peak = first.get("initial_lr", first.get("max_lr"))
    schedule = state.scheduler if isinstance(state.scheduler, dict) else {}
    if list(schedule) == ["last_batch_iteration"] and peak is None and not has_new_rate:
        raise UnsupportedError(
            f"the run has one of DeepSpeed's schedules, and saved only its present rate, "
            f"{first.get('lr')}; give the peak rate with --lr"
        )
    if decay and state.is_decoupled(first) is None:
        raise UnsupportedError(
            "the torch that saved this run did not record whether it used Adam or AdamW, and "
            "Megatron would go on as AdamW; load and save it once under a current torch, or "
            "export it with --format hf, and convert that"
        )
    if decay and state.is_decoupled(first) is False:
        raise UnsupportedError(
            "the run added its weight decay to the gradient, and Megatron would go on as AdamW; "
            "export it with --format hf, and convert that"
        )
    settings = {
        "lr_mult": 1.0,
        "is_decoupled_lr": False,
        "max_lr": first.get("lr") if peak is None else peak,
        "min_lr": 0.0,
        "lr": first.get("lr"),
        "betas": tuple(first.get("betas", (0.9, 0.999))),
        "eps": first.get("eps", 1e-8),
        "bias_correction": True,
        STEP: state.optimizer_step,
    }
    return [settings | {"wd_mult": mult, "weight_decay": decay * mult} for mult in (1.0, 0.0)]


def as_megatron(
    state: TrainingState, has_new_rate: bool, warnings: list[str]
) -> tuple[TrainingState, RunSettings]:
    state, model = as_saved_model(state)
    arguments, groups = arguments_of(model), []
    if any(len(parameter.states) > 1 for parameter in state.parameters) and state.groups:
        state = _as_trained(state, warnings)
        groups = _groups(state, has_new_rate, warnings)
    else:
        weights = [replace(p, states={WEIGHT: p.weight}, role="trained") for p in state.parameters]
        state = replace(state, parameters=weights, groups=[], step=None, samples=None)
    state = from_saved(state, model, "megatron")
    left_out = state.left_out + ["the source's schedule"] * (state.scheduler is not None)
    parameters = stacked(state.parameters) if arguments["moe_layer_freq"] == 1 else state.parameters
    computed_in = {p.model_dtype or p.weight.dtype for p in parameters if len(p.shape) > 1}
    names = {dtype.name for dtype in computed_in}
    arguments |= {"bf16": "bfloat16" in names, "fp16": "float16" in names}
    arguments |= {"consumed_train_samples": state.samples}
    state = replace(state, parameters=parameters, left_out=left_out)
    return state, RunSettings({"iteration": state.step or 0}, arguments, groups)
