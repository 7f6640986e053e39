"""A universal checkpoint as the source: it is already merged, one file for each state."""

import math
from collections import defaultdict
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions
from shardmill_workers.checkpoint.frameworks.deepspeed.description import (
    Checkpoint,
    Group,
    Optimizer,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import (
    experts,
    flat,
    module,
    pipeline,
    ranks,
    stage3,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.frozen import read_frozen
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.states import group_shapes
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.formats.inert import Instance
from shardmill_workers.formats.torch_pickle import Shape, as_shape
from shardmill_workers.storage import FileInfo, locations

OPTIMIZER_FILE = "optimizer_state.pt"
ORIGIN_KEY = "shardmill"
"""In the optimizer's file: what a reader cannot tell from the rest of our outputs."""
_NOT_EXTRAS = ("param_groups", stage3.STATES_KEY, stage3.WEIGHTS_KEY, ORIGIN_KEY)


async def state_files(folder: TagFolder) -> dict[str, FileInfo]:
    """The files below `zero/`, by their paths there."""
    zero = locations.join(folder.location, "zero")
    files = await storage.walk(zero)
    return {locations.relative(f.location, zero): f for f in files if f.location.endswith(".pt")}


def _parameter(name: str, files: dict[str, TorchFile], shape: Shape | None) -> Parameter:
    parameter = Parameter(name, {})
    for state, file in sorted(files.items(), key=lambda item: item[0] != WEIGHT):
        with blame_file(file.location):
            if isinstance(file.tree, dict):
                tensor = file.required_tensor(file.tree["param"])
                parameter.hints = {key: v for key, v in file.tree.items() if key != "param"}
            elif state == STEP or not (bare := file.tensor(file.tree)) or not bare.shape:
                parameter.scalars[state] = file.tree
                continue
            elif shape is None:
                raise ValueError("it is flat, and nothing records its shape")
            elif bare.numel == math.prod(shape):
                tensor = bare.reshape(*shape)
            else:
                raise ValueError(f"it has {bare.numel:,} elements for the shape {list(shape)}")
            if parameter.states and tensor.shape != parameter.shape:
                raise ValueError("its shape is not that of the weight beside it")
            parameter.states[state] = tensor
    return parameter


def _group_members(
    checkpoint: Checkpoint, optimizer: Optimizer
) -> tuple[dict[str, int], dict[str, Shape]]:
    """Each trained name's group and shape, in declared order."""
    owners = {n: i for i, group in enumerate(optimizer.settings) for n in group.get("params", ())}
    is_shuffled = checkpoint.stage < 3 and "zero_stage" in optimizer.extras
    is_shuffled &= flat.uses(flat.ROUND_ROBIN_KEY, checkpoint.config, optimizer.extras)
    members: dict[str, int] = {}
    shapes: dict[str, Shape] = {}
    for file in checkpoint.model_states:
        for number, group in enumerate(group_shapes(file)):
            names = list(group)
            for name in (
                zero_partitions.undo_round_robin(names, checkpoint.dp) if is_shuffled else names
            ):
                members.setdefault(name, owners.get(number, len(optimizer.settings) - 1))
            shapes |= group
    return members, shapes


def _stage(saved: dict[str, Any]) -> int:
    stage = saved.get("zero_stage", saved.get(ORIGIN_KEY, {}).get("stage", 1))
    return int(stage.arguments[0] if isinstance(stage, Instance) else stage)


async def describe_universal(folder: TagFolder, reader: Reader) -> Checkpoint:
    infos = await state_files(folder)
    if OPTIMIZER_FILE not in infos:
        raise MissingFilesError(folder.location, [f"zero/{OPTIMIZER_FILE}"])
    model_states = await ranks.open_model_states(folder, reader, stage3=not folder.model_files)
    opened = dict(
        zip(infos, await reader.open_all(list(infos.values()), scalars=True), strict=True)
    )
    saved, metadata = opened[OPTIMIZER_FILE].tree, model_states[0].tree
    tp, pp = pipeline.parallel_sizes(folder, model_states)
    dp, config = ranks.rank_count(metadata["dp_world_size"]), Config(metadata.get("ds_config"))
    files = [*model_states, *opened.values()]
    checkpoint = Checkpoint(
        "universal", _stage(saved), dp, tp, pp, config, [], model_states, [], files
    )
    checkpoint.excludes_frozen = (
        checkpoint.stage > 1 and metadata.get("frozen_param_shapes") is None
    )
    extras = {key: value for key, value in saved.items() if key not in _NOT_EXTRAS}
    optimizer = Optimizer([], list(saved["param_groups"]), extras)
    while ORIGIN_KEY in saved and optimizer.settings[-1:] == [{"params": []}]:
        checkpoint.spare_groups += 1
        optimizer.settings.pop()
    is_shuffled = checkpoint.stage < 3 and flat.uses(flat.ROUND_ROBIN_KEY, config, extras)
    if ORIGIN_KEY not in saved and is_shuffled and dp > 1:
        raise UnsupportedError(
            f"{folder.location} is of a run with round_robin_gradients, under which "
            "ds_to_universal scrambles the parameters; convert from the original checkpoint"
        )

    by_name: defaultdict[str, dict[str, TorchFile]] = defaultdict(dict)
    for path, file in opened.items():
        name, _, state = path.removesuffix(".pt").rpartition("/")
        if name:
            by_name[name][state] = file
    members, shapes = _group_members(checkpoint, optimizer)
    ours = saved.get(ORIGIN_KEY, {})
    checkpoint.is_unordered = bool(ours.get("is_unordered"))
    members, shapes = ours.get("groups") or members, ours.get("shapes") or shapes
    if missing := [name for name in ours.get("frozen", ()) if name not in by_name]:
        raise MissingFilesError(folder.location, [f"zero/{name}/{WEIGHT}.pt" for name in missing])
    trained = _read_trained(folder, by_name, members, shapes, saved)
    for index in sorted({parameter.group or 0 for parameter in trained}):
        optimizer.groups.append(Group(index, [[p for p in trained if p.group == index]]))
    await _add_untrained(checkpoint, folder, reader, optimizer, by_name, ours)
    return checkpoint


def _read_trained(
    folder: TagFolder,
    by_name: dict[str, dict[str, TorchFile]],
    members: dict[str, int],
    shapes: dict[str, Shape],
    saved: dict[str, Any],
) -> list[Parameter]:
    """Takes them out of `by_name`."""
    of_experts = {experts.without_expert_number(name): group for name, group in members.items()}
    for name, states in by_name.items():
        if (
            len(states) > 1
            and (group := of_experts.get(experts.without_expert_number(name))) is not None
        ):
            members.setdefault(name, group)
    expected: defaultdict[int, set[str]] = defaultdict(lambda: {WEIGHT})
    for name, group in members.items():
        expected[group].update(by_name.get(name, ()))
    missing = [
        f"zero/{name}/{state}.pt"
        for name, group in members.items()
        for state in sorted(expected[group].difference(by_name.get(name, ())))
    ]
    if missing:
        raise MissingFilesError(folder.location, missing)
    # DeepSpeed's own output of stage 3 has the step only here.
    shared = saved.get(stage3.STATES_KEY, {}).get("state", {}).get(0, {})
    trained = []
    for name, group in members.items():
        parameter = _parameter(name, by_name.pop(name), shapes.get(name))
        parameter.group = group
        parameter.scalars |= saved.get(ORIGIN_KEY, {}).get("scalars", {}).get(name, {})
        if STEP in shared and ORIGIN_KEY not in saved:
            parameter.scalars.setdefault(STEP, shared[STEP])
        trained.append(parameter)
    return trained


def _lacks_frozen(folder: TagFolder) -> UnsupportedError:
    return UnsupportedError(
        f"{folder.location} has only slices of its frozen weights; use the original checkpoint"
    )


async def _add_untrained(
    checkpoint: Checkpoint,
    folder: TagFolder,
    reader: Reader,
    optimizer: Optimizer,
    by_name: dict[str, dict[str, TorchFile]],
    ours: dict[str, Any],
) -> None:
    first = checkpoint.model_states[0]
    state_dict, metadata = module.read_module(first), dict(first.tree)
    metadata["shared_params"] = ours.get("aliases") or metadata.get("shared_params")
    metadata["buffer_names"] = ours.get("buffers") or metadata.get("buffer_names") or []
    trained = {parameter.name for parameter in optimizer.parameters()}
    not_frozen = {*metadata["buffer_names"], *module.find_aliases(metadata, state_dict, trained)}
    dtypes = ours.get("frozen", {})
    frozen = []
    for name, files in by_name.items():
        if name not in not_frozen:
            shape = (ours.get("shapes") or metadata.get("frozen_param_shapes") or {}).get(name)
            parameter = _parameter(name, files, shape and as_shape(shape))
            own = DTYPES.get(dtypes.get(name)) or getattr(
                state_dict.tensors.get(name), "dtype", None
            )
            weight = parameter.weight.cast(own or parameter.weight.dtype, name)
            frozen.append(Parameter(name, {WEIGHT: weight}, role="frozen", hints=parameter.hints))
    if checkpoint.stage == 3 and not ours and not frozen:
        if metadata.get("frozen_param_shapes") and checkpoint.tp > 1:
            raise _lacks_frozen(folder)
        frozen, others = await read_frozen(folder, reader, first, 0, checkpoint.dp)
        checkpoint.files += others
    shard = module.assemble_shard(
        optimizer, frozen, state_dict, metadata, trained=trained, holds_weights=checkpoint.stage < 3
    )
    if not ours and checkpoint.tp > 1 and any(p.role == "frozen" for p in shard.untrained):
        raise _lacks_frozen(folder)
    if not ours and checkpoint.is_pipeline:
        checkpoint.warnings.append(
            f"{folder.location} is ds_to_universal's output of a pipeline, so any frozen weights "
            "and buffers are missing; the original checkpoint has them"
        )
    checkpoint.shards.append(shard)
