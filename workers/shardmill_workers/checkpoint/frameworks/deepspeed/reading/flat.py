"""Stages 1 and 2, `BF16_Optimizer` and elastic checkpoints: each group is one partitioned vector.

Offsets come from the parameter shapes, never from `param_slice_mappings`, which are wrong under
round-robin gradients.
"""

import math
from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group, Layout, Optimizer
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import (
    MIXED,
    rank_count,
    require_agreement,
    saved_stage,
    saved_state,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.states import (
    Partitions,
    group_shapes,
    read_partitions,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.zero_partitions import FlatLayout
from shardmill_workers.checkpoint.state import STEP, Parameter, plain_settings
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.inert import same
from shardmill_workers.formats.torch_pickle import Shape, as_count
from shardmill_workers.transfer.content import Content, Joined, Slice

WEIGHTS_KEY = "single_partition_of_fp32_groups"
STATES_KEY = "base_optimizer_state"
ELASTIC_STEP_KEY = "base_optimizer_state_step"
GAPS_KEY = "param_alignment_paddings"
MAPPINGS_KEY = "param_slice_mappings"
ROUND_ROBIN_KEY = "round_robin_gradients"
"""Kept among an optimizer's extras when the saved config is only a path."""
DATA_FIRST_KEY = "use_data_before_expert_parallelism"
MUON_STATE = "momentum_buffer"


def flat_layout(first: TorchFile) -> Layout:
    if saved_stage(first) is None:
        return "bf16"
    return "elastic" if isinstance(saved_state(first)[STATES_KEY], list) else "flat"


def _settings(file: TorchFile) -> list[dict[str, Any]]:
    state = saved_state(file)
    if not isinstance(state[STATES_KEY], list):
        return list(state[STATES_KEY]["param_groups"])
    step = {STEP: state[ELASTIC_STEP_KEY]} if ELASTIC_STEP_KEY in state else {}
    return [{**step, "params": [index]} for index in range(len(state[STATES_KEY]))]


def _mapped_names(files: Sequence[TorchFile], group: int) -> list[str]:
    mappings = (saved_state(file).get(MAPPINGS_KEY) for file in files)
    return list(dict.fromkeys(name for mapping in mappings if mapping for name in mapping[group]))


def _infer_options(files: Sequence[TorchFile], shapes: list[dict[str, Shape]]) -> dict[str, bool]:
    """Without the config: the mappings follow the declared order, and the shapes the stored one."""
    first, counts = saved_state(files[0]), saved_state(files[0])["partition_count"]
    inferred: dict[str, bool] = {}
    for index, group in enumerate(shapes):
        stored = [name for name, shape in group.items() if math.prod(shape)]
        mapped = _mapped_names(files, index)
        if counts[index] == len(files):
            if sorted(mapped) == sorted(stored) and 1 < len(files) < len(stored):
                inferred[ROUND_ROBIN_KEY] = inferred.get(ROUND_ROBIN_KEY, False) or mapped != stored
        elif counts[index] > 1:
            second = saved_state(files[1])[MAPPINGS_KEY][index]
            inferred[DATA_FIRST_KEY] = not same(first[MAPPINGS_KEY][index], second)
    return inferred


def uses(option: str, config: Config, extras: dict[str, Any]) -> bool:
    return config.zero_flag(option) or config.flag(option) or bool(extras.get(option))


def read_flat(files: Sequence[TorchFile], model_states: TorchFile, config: Config) -> Optimizer:
    shapes, first = group_shapes(model_states), saved_state(files[0])
    require_agreement(files, "param_groups", lambda f: [plain_settings(s) for s in _settings(f)])
    require_agreement(files, GAPS_KEY, lambda file: saved_state(file).get(GAPS_KEY))
    count = require_agreement(
        files, "the number of groups", lambda f: len(saved_state(f)[WEIGHTS_KEY])
    )
    if count != len(shapes):
        raise DamagedFileError(
            f"{files[0].location} has {count} groups and {model_states.name} {len(shapes)}: {MIXED}"
        )
    partitioned = (WEIGHTS_KEY, STATES_KEY, MAPPINGS_KEY, ELASTIC_STEP_KEY)
    extras = {key: value for key, value in first.items() if key not in partitioned}
    if not config.is_known:
        extras = _infer_options(files, shapes) | extras
    optimizer = Optimizer([], _settings(files[0]), extras)
    is_plain = flat_layout(files[0]) == "bf16"
    for index, group in enumerate(shapes):
        counts = first["partition_count"]
        ranks = rank_count(counts[index] if isinstance(counts, list) else counts)
        if len(files) % ranks:
            raise ValueError(f"group {index} is cut into {ranks} partitions for {len(files)} ranks")
        data_first = uses(DATA_FIRST_KEY, config, extras)
        variants = []
        for holders in zero_partitions.expert_ranks(len(files), len(files) // ranks, data_first):
            reading = _GroupReading([files[rank] for rank in holders], index, group, optimizer)
            stored = reading.parameters(whole_momentum=not is_plain)
            is_shuffled = uses(ROUND_ROBIN_KEY, config, extras) and not is_plain
            variants.append(
                zero_partitions.undo_round_robin(stored, ranks) if is_shuffled else stored
            )
        is_expert = len(variants) > 1 or bool(optimizer.settings[index].get("moe"))
        optimizer.groups.append(Group(index, variants, is_expert))
    return optimizer


class _GroupReading:
    def __init__(
        self, files: Sequence[TorchFile], index: int, shapes: dict[str, Shape], optimizer: Optimizer
    ) -> None:
        self._files, self._index, self._shapes, self._optimizer = files, index, shapes, optimizer
        sizes = [math.prod(shape) for shape in shapes.values()]
        gaps = saved_state(files[0]).get(GAPS_KEY)
        # Old releases record all the padding on the last rank, new ones rank by rank.
        recorded: list[Any] = [saved_state(file).get("group_paddings") for file in files]
        padding = sum(as_count(row[index]) for row in recorded) if all(recorded) else None
        gaps = [as_count(gap) for gap in gaps[index]] if gaps else [0] * len(sizes)
        self.layout = FlatLayout(sizes, gaps, len(files), padding)
        if (self.layout.total + self.layout.padding) % len(files):
            raise DamagedFileError(
                f"the sizes and padding of group {index} in {files[-1].location} and the other "
                f"ranks do not fit the parameter shapes in the model states: {MIXED}"
            )

    def _read(self, file: TorchFile) -> tuple[Any, dict[str, Any]]:
        saved, index = saved_state(file), self._index
        if isinstance(saved[STATES_KEY], list):
            return saved[WEIGHTS_KEY][index], saved[STATES_KEY][index]
        (number,) = saved[STATES_KEY]["param_groups"][index]["params"]
        return saved[WEIGHTS_KEY][index], saved[STATES_KEY]["state"].get(number, {})

    def parameters(self, whole_momentum: bool) -> list[Parameter]:
        layout, index, names = self.layout, self._index, list(self._shapes)
        found = read_partitions(self._files, self._read, lambda rank: not layout.filled(rank))
        is_muon = whole_momentum and self._optimizer.settings[index].get("use_muon")
        vectors = {}
        for state in list(found.tensors):
            read = self._muon_vector if is_muon and state == MUON_STATE else self._vector
            if (content := read(found, state)) is not None:
                vectors[state] = Tensor(found.tensors[state][0].dtype, (layout.total,), content)
        self._optimizer.unsupported_reason = (
            self._optimizer.unsupported_reason or found.unsupported_reason
        )
        for rank, file in enumerate(self._files):
            fragments = list(layout.fragments(rank))
            held = sum(fragment.numel for fragment in fragments)
            if fragments and not self._optimizer.settings[index].get("moe"):
                part = max(fragments, key=lambda fragment: fragment.numel)
                self._optimizer.leading[file.name] = names[part.parameter], part.start, part.numel
            self._optimizer.held[file.name] += held
            self._optimizer.padding[file.name] += layout.partition - held
        return [
            Parameter(
                name,
                {state: vector.flat_slice(start, shape) for state, vector in vectors.items()},
                found.scalars,
                group=index,
            )
            for (name, shape), start in zip(self._shapes.items(), layout.starts, strict=True)
        ]

    def _vector(self, found: Partitions, state: str) -> Content | None:
        layout = self.layout
        found.require_sizes(
            state,
            lambda rank, numel: layout.filled(rank) <= numel <= layout.partition,
            f"group {self._index}",
        )
        if state not in found.tensors:
            return None
        return Joined(
            tensor.flat_slice(0, (layout.filled(rank),)).content
            for rank, tensor in enumerate(found.tensors[state])
        )

    def _muon_vector(self, found: Partitions, state: str) -> Content | None:
        """A rank keeps the whole momentum of each matrix that it has a part of."""
        layout = self.layout
        held = [list(layout.fragments(rank)) for rank in range(layout.ranks)]
        found.require_sizes(
            state,
            lambda rank, numel: numel == sum(layout.sizes[f.parameter] for f in held[rank]),
            f"group {self._index}",
        )
        if state not in found.tensors:
            return None
        pieces: list[Content] = []
        for rank, tensor in enumerate(found.tensors[state]):
            matrix, width = 0, tensor.dtype.size
            ends = [f.offset for f in held[rank][1:]] + [layout.filled(rank)]
            lead = held[rank][0].offset if held[rank] else layout.filled(rank)
            pieces.append(Slice(tensor.content, tensor.content.size, lead * width))  # a gap
            for fragment, end in zip(held[rank], ends, strict=False):
                own = tensor.flat_slice(matrix + fragment.start, (fragment.numel,))
                pieces.append(own.flat_slice(0, (end - fragment.offset,)).content)
                matrix += layout.sizes[fragment.parameter]
        return Joined(pieces)
