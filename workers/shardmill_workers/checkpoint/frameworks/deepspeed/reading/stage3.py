"""Stage 3: every parameter is padded and cut by itself, and each rank joins its pieces."""

import math
from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group, Optimizer
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import (
    MIXED,
    require_agreement,
    saved_state,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.states import (
    group_shapes,
    read_partitions,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.zero_partitions import (
    piece_size,
    stage3_padding,
)
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, plain_settings
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.torch_pickle import Shape
from shardmill_workers.transfer.stripes import Gathered, are_tiny

WEIGHTS_KEY = "fp32_flat_groups"
STATES_KEY = "optimizer_state_dict"
PARTITION_GROUPS_KEY = "ds_zero_partition_groups"
EXPERT_FAMILY = "autoep_expert"


def _settings(file: TorchFile) -> list[dict[str, Any]]:
    return list(saved_state(file)[STATES_KEY]["param_groups"])


def _holders(files: Sequence[TorchFile], sub_group: int) -> tuple[list[list[TorchFile]], bool]:
    """The files that hold each expert-parallel rank's variant, and whether these are experts."""
    if not saved_state(files[0]).get(PARTITION_GROUPS_KEY):
        return [list(files)], False
    variants: dict[tuple[int, ...], dict[int, TorchFile]] = {}
    for file in files:
        with blame_file(file.location):
            place = saved_state(file)[PARTITION_GROUPS_KEY][sub_group]
            variants.setdefault(tuple(place["partition_ranks"]), {})[place["partition_rank"]] = file
    holders = [[variants[ranks][i] for i in range(len(ranks))] for ranks in sorted(variants)]
    is_expert = EXPERT_FAMILY in place["families"]
    return (holders if is_expert else holders[:1]), is_expert


def _read_sub_group(
    files: Sequence[TorchFile],
    number: int,
    shapes: dict[str, Shape],
    index: int,
    optimizer: Optimizer,
) -> list[Parameter]:
    def read(file: TorchFile) -> tuple[Any, dict[str, Any]]:
        saved = saved_state(file)
        return saved[WEIGHTS_KEY][number], saved[STATES_KEY]["state"].get(number, {})

    found = read_partitions(files, read)
    sizes = [math.prod(shape) for shape in shapes.values()]
    pieces = [piece_size(size, len(files)) for size in sizes]
    share = sum(pieces)
    for state in list(found.tensors):
        found.require_sizes(state, lambda _, numel: numel == share, f"sub-group {number}")
    optimizer.unsupported_reason = optimizer.unsupported_reason or found.unsupported_reason
    for file, padding in zip(files, stage3_padding(sizes, len(files)), strict=True):
        optimizer.held[file.name] += share - padding
        optimizer.padding[file.name] += padding
    stripes = {state: [t.content for t in tensors] for state, tensors in found.tensors.items()}
    is_tiny = are_tiny(stripes[WEIGHT], len(shapes))
    parameters, offset = [], 0
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        states = {}
        for state, tensors in found.tensors.items():
            width = tensors[0].dtype.size
            size = math.prod(shape) * width
            content = Gathered(stripes[state], offset * width, piece * width, size, is_tiny)
            states[state] = Tensor(tensors[0].dtype, shape, content)
        parameters.append(Parameter(name, states, found.scalars, group=index))
        offset += piece
    return parameters


def read_stage3(files: Sequence[TorchFile], model_states: TorchFile) -> Optimizer:
    shapes, first = group_shapes(model_states), saved_state(files[0])
    require_agreement(files, "param_groups", lambda f: [plain_settings(s) for s in _settings(f)])
    count = require_agreement(
        files, "the number of sub-groups", lambda f: len(saved_state(f)[WEIGHTS_KEY])
    )
    if count != len(shapes):
        raise DamagedFileError(
            f"{files[0].location} has {count} sub-groups and {model_states.name} "
            f"{len(shapes)}: {MIXED}"
        )
    extras = {key: value for key, value in first.items() if key not in (WEIGHTS_KEY, STATES_KEY)}
    optimizer = Optimizer([], _settings(files[0]), extras)
    owners = {n: index for index, group in enumerate(optimizer.settings) for n in group["params"]}
    groups = optimizer.groups
    for number, sub_group in enumerate(shapes):
        index, (holders, is_expert) = owners[number], _holders(files, number)
        variants = [_read_sub_group(h, number, sub_group, index, optimizer) for h in holders]
        if not groups or (groups[-1].index, groups[-1].is_expert) != (index, is_expert):
            groups.append(Group(index, [[] for _ in variants], is_expert))
        for gathered, variant in zip(groups[-1].variants, variants, strict=True):
            gathered += variant
    for group in groups:
        if len({tuple(parameter.states) for parameter in group.parameters}) > 1:
            optimizer.unsupported_reason = (
                f"{files[0].location} has optimizer states for only some sub-groups, as a "
                "partial offload (`ratio` below 1) leaves it"
            )
    return optimizer
