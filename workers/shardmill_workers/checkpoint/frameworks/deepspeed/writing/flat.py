"""Cuts each group into the partitions of stage 1 or 2, in the order that the new run will use."""

from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group, ModelSlice
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import flat, stage3
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.states import (
    SharedStates,
    saved_stage,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.zero_spec import ZeroSpec
from shardmill_workers.checkpoint.frameworks.deepspeed.zero_partitions import FlatLayout
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.inert import Ordered, new_object
from shardmill_workers.formats.torch_pickle import new_tensor
from shardmill_workers.transfer.content import Content, Joined, Slice


class _Vector:
    """One group, or one expert-parallel rank's variant of it."""

    def __init__(self, parameters: Sequence[Parameter], gaps: list[int], ranks: int) -> None:
        self.parameters, self.gaps = parameters, gaps
        self.layout = FlatLayout([parameter.numel for parameter in parameters], gaps, ranks)
        self.shared = SharedStates(parameters)
        self._joined = {
            state: Joined(
                Slice(content, 0, content.size + gap * self.shared.dtypes[state].size)
                for content, gap in zip(contents, gaps, strict=True)
            )
            for state, contents in self.shared.contents.items()
        }

    def _pickled(self, state: str, content: Content) -> Any:
        dtype = self.shared.dtypes[state]
        return new_tensor(dtype, (content.size // dtype.size,), content)

    def partition(self, state: str, rank: int, *, padded: bool) -> Any:
        layout, width = self.layout, self.shared.dtypes[state].size
        count = layout.partition if padded else layout.filled(rank)
        start = rank * layout.partition
        return self._pickled(state, Slice(self._joined[state], start * width, count * width))

    def whole_matrices(self, state: str, rank: int) -> Any:
        contents = self.shared.contents[state]
        return self._pickled(
            state, Joined(contents[f.parameter] for f in self.layout.fragments(rank))
        )

    def mapping(self, rank: int) -> Ordered:
        address = ("deepspeed.utils.tensor_fragment", "fragment_address")
        return Ordered(
            (self.parameters[f.parameter].name, new_object(*address, numel=f.numel, start=f.offset))
            for f in self.layout.fragments(rank)
        )


class FlatPartitioner:
    def __init__(self, shard: ModelSlice, spec: ZeroSpec) -> None:
        self._shard, self._spec, optimizer = shard, spec, shard.optimizer
        self._is_plain = spec.layout == "bf16"
        if [group.index for group in optimizer.groups] != list(range(len(optimizer.settings))):
            raise UnsupportedError(
                "the optimizer has a group that trains nothing, or one that mixes experts with "
                "other parameters, which stages 1 and 2 cannot hold"
            )
        is_aligned = spec.config.zero_flag("parameter_alignment") or any(
            map(any, optimizer.extras.get(flat.GAPS_KEY) or ())
        )
        self._is_aligned = is_aligned and not self._is_plain
        self._vectors = [
            [self._vector(g, variant) for variant in g.variants] for g in optimizer.groups
        ]
        self.stored_groups = [variants[0].parameters for variants in self._vectors]

    def _vector(self, group: Group, parameters: list[Parameter]) -> _Vector:
        spec, shard = self._spec, self._shard
        ranks = spec.dp // len(group.variants)
        if (
            flat.uses(flat.ROUND_ROBIN_KEY, spec.config, shard.optimizer.extras)
            and not self._is_plain
        ):
            parameters = zero_partitions.round_robin(parameters, ranks)
        gaps = [0] * len(parameters)
        if self._is_aligned:
            dtype = shard.model_dtypes.get(parameters[0].name) or spec.config.model_dtype
            gaps = zero_partitions.alignment_gaps([p.numel for p in parameters], dtype.size)
        return _Vector(parameters, gaps, ranks)

    def _optimizer_state(self, index: int, vector: _Vector, rank: int) -> dict[str, Any]:
        is_muon = self._shard.optimizer.settings[index].get("use_muon") and not self._is_plain
        state = vector.shared.scalars()
        for name in vector.shared.contents:
            if is_muon and name == flat.MUON_STATE:
                state[name] = vector.whole_matrices(name, rank)
            elif name != WEIGHT:
                state[name] = vector.partition(name, rank, padded=self._spec.layout != "elastic")
        return state

    def _base_state(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        settings = self._shard.optimizer.settings
        if self._spec.layout == "elastic":
            # DeepSpeed saves this only for some optimizers, but loads nothing without it.
            step = settings[0].get(STEP, as_number(self.stored_groups[0][0].scalars.get(STEP, 0)))
            return {flat.STATES_KEY: states, flat.ELASTIC_STEP_KEY: step}
        return {
            flat.STATES_KEY: {
                "state": {index: state for index, state in enumerate(states) if state},
                "param_groups": [{**group, "params": [i]} for i, group in enumerate(settings)],
            }
        }

    def state_of(self, rank: int) -> dict[str, Any]:
        places = (self._spec.place(len(variants), rank) for variants in self._vectors)
        held = [
            (variants[ep], at) for variants, (ep, at) in zip(self._vectors, places, strict=True)
        ]
        extras = self._shard.optimizer.extras
        outdated = ("zero_stage", flat.GAPS_KEY, stage3.PARTITION_GROUPS_KEY)
        state = {key: value for key, value in extras.items() if key not in outdated}
        state |= self._base_state(
            [self._optimizer_state(i, *place) for i, place in enumerate(held)]
        )
        state |= {
            flat.WEIGHTS_KEY: [v.partition(WEIGHT, at, padded=self._is_plain) for v, at in held],
            "group_paddings": [v.layout.partition - v.layout.filled(at) for v, at in held],
            "partition_count": [vector.layout.ranks for vector, _ in held],
            "ds_version": extras.get("ds_version") or self._spec.ds_version,
            flat.MAPPINGS_KEY: [vector.mapping(at) for vector, at in held],
        }
        if not self._is_plain:
            state["zero_stage"] = saved_stage(self._spec.stage)
            if self._is_aligned or flat.GAPS_KEY in extras:
                state[flat.GAPS_KEY] = [vector.gaps for vector, _ in held]
        return state
