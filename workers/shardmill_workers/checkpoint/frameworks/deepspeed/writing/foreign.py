"""Another framework's state, described as if DeepSpeed had saved it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.containers.schedules import portable_schedule, regrouped
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import (
    Checkpoint,
    Group,
    ModelSlice,
    Optimizer,
    pickled_shapes,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import model_file_name
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.states import saved_stage
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import ADAM_STATES, STEP, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import zeros
from shardmill_workers.checkpoint.tensor.pickled import as_number, float_tensor, pickled
from shardmill_workers.errors import name_some
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.formats.inert import Ordered

_DEFAULT_STAGE = 2
_VERSION = "0.20.3"
"""The loaders demand one. This is the release that the outputs are tested with."""
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable", STEP)
"""Settings that are the new run's to choose."""
_OF_PARAMETERS = (".weight", ".bias")
_SPARE_GROUPS = 16
"""Another framework's run may have had fewer groups than DeepSpeed's will."""


def _with_new_optimizer(state: TrainingState) -> TrainingState:
    """Zero moments at step 0 are exactly what Adam starts with."""

    def started(p: Parameter) -> Parameter:
        moments = dict.fromkeys(ADAM_STATES, zeros(FLOAT32, p.shape))
        return replace(p, states=p.states | moments, scalars=step, group=0)

    step = {STEP: pickled(float_tensor(0))}
    parameters = [started(p) if p.role == "trained" else p for p in state.parameters]
    return replace(state, parameters=parameters, groups=[{}], step=0, scheduler=None)


def kept_groups(state: TrainingState) -> list[int]:
    """DeepSpeed has no group that trains nothing."""
    return sorted({p.group for p in state.having("trained") if p.group is not None})


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key not in _KERNEL_CHOICES}
    # It may be a guess, and the universal loader would make an Adam of the new run's AdamW by it.
    if settings.get("decoupled_weight_decay") is False:
        settings["adam_w_mode"] = settings.pop("decoupled_weight_decay")
    return ({"bias_correction": True} if "betas" in group else {}) | settings


def _with_deepspeeds_groups(state: TrainingState) -> TrainingState:
    """It also wants each step as a tensor."""
    used = kept_groups(state)
    steps: dict[object, Any] = {}

    def moved(p: Parameter) -> Parameter:
        if p.role != "trained" or p.group is None:
            return replace(p, group=None)
        scalars = dict(p.scalars)
        if type(step := as_number(scalars.get(STEP))) in (int, float):
            scalars[STEP] = steps.setdefault(step, pickled(float_tensor(step)))
        states = {name: tensor.widened() for name, tensor in p.states.items()}
        return replace(p, states=states, scalars=scalars, group=used.index(p.group))

    groups = [{**_settings(state.groups[old]), "params": [new]} for new, old in enumerate(used)]
    parameters = list(map(moved, state.parameters))
    scheduler = regrouped(state.scheduler, len(state.groups), used)
    return replace(state, parameters=parameters, groups=groups, scheduler=scheduler)


def _model_states(state: TrainingState, groups: Sequence[Group], stage: int) -> dict[str, Any]:
    # A state dict does not say which entries are buffers, and the loader takes those from here.
    unsure = (p for p in state.parameters if not p.name.endswith(_OF_PARAMETERS))
    module = {p.name: pickled(p.weight) for p in (*unsure, *state.having("buffer"))}
    return {
        "module": Ordered(module),
        "buffer_names": state.named("buffer"),
        "optimizer": None,
        "param_shapes": [pickled_shapes(group.parameters) for group in groups],
        "frozen_param_shapes": None
        if state.excludes_frozen
        else pickled_shapes(state.having("frozen")),
        "frozen_param_fragments": None,
        "shared_params": dict(state.aliases),
        "lr_scheduler": portable_schedule(state),
        "skipped_steps": 0,
        "global_steps": state.step or 0,
        **({} if state.samples is None else {"global_samples": state.samples}),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": stage}},
        "ds_version": _VERSION,
    }


def _doubts(state: TrainingState, request: ConvertRequest) -> Iterator[str]:
    """A state dict does not say why an entry has no optimizer state."""
    frozen = list(state.having("frozen"))
    if request.format == "zero" and (idle := [p.name for p in frozen if p.group is not None]):
        yield (
            f"the optimizer lists {name_some(idle)} but has no state for them, so they are written "
            "as frozen; DeepSpeed will refuse the output unless the new run freezes them"
        )
    unsure = [p.name for p in frozen if p.group is None and not p.name.endswith(_OF_PARAMETERS)]
    if request.stage == 3 and unsure:
        yield (
            f"{name_some(unsure)} are written as frozen parameters; if they are buffers, DeepSpeed "
            "will refuse the output under stage 3, so use --stage 2"
        )


def as_deepspeed(
    state: TrainingState, request: ConvertRequest, warnings: list[str]
) -> tuple[Checkpoint, TrainingState]:
    if is_new := not state.groups:
        warnings.append("the source has no optimizer state, so the output has a new Adam's")
    warnings += _doubts(state, request)
    state = _with_deepspeeds_groups(_with_new_optimizer(state) if is_new else state)
    trained, stage = list(state.having("trained")), request.stage or _DEFAULT_STAGE
    groups = [Group(i, [[p for p in trained if p.group == i]]) for i in range(len(state.groups))]
    tree = _model_states(state, groups, stage)
    extras = {"zero_stage": saved_stage(stage), "ds_version": _VERSION}
    shard = ModelSlice(
        Optimizer(groups, state.groups, extras),
        [parameter for parameter in state.parameters if parameter.role != "trained"],
        state.aliases,
        {p.name: p.model_dtype or p.weight.dtype for p in state.parameters},
    )
    file = TorchFile.unsaved(model_file_name(0), tree)
    checkpoint = Checkpoint(
        "universal", stage, 1, 1, 1, Config(tree["ds_config"]), [shard], [file], [], []
    )
    checkpoint.excludes_frozen = state.excludes_frozen
    checkpoint.is_unordered, checkpoint.spare_groups = not state.is_ordered, _SPARE_GROUPS
    return checkpoint, state
