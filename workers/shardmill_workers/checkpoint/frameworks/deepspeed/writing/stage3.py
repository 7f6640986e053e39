"""Cuts every parameter into the pieces of stage 3, in the sub-groups that the new run will form."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group, ModelSlice
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import flat, stage3
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.states import (
    SharedStates,
    saved_stage,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.zero_spec import ZeroSpec
from shardmill_workers.checkpoint.state import WEIGHT, Parameter
from shardmill_workers.formats.inert import new_object
from shardmill_workers.formats.torch_pickle import new_tensor
from shardmill_workers.transfer.stripes import Stripe, Striping

_OF_OTHER_STAGES = ("group_paddings", flat.GAPS_KEY)


class _Pieces:
    """One sub-group, or one expert-parallel rank's variant of it."""

    def __init__(self, parameters: Sequence[Parameter], ranks: int) -> None:
        self.parameters, self.shared = parameters, SharedStates(parameters)
        pieces = [zero_partitions.piece_size(parameter.numel, ranks) for parameter in parameters]
        self._share = sum(pieces)
        self._stripings = {
            state: Striping(
                contents, [piece * self.shared.dtypes[state].size for piece in pieces], ranks
            )
            for state, contents in self.shared.contents.items()
        }

    def of_rank(self, rank: int) -> dict[str, Any]:
        return {
            state: new_tensor(self.shared.dtypes[state], (self._share,), Stripe(striping, rank))
            for state, striping in self._stripings.items()
        }


class Stage3Partitioner:
    def __init__(self, shard: ModelSlice, spec: ZeroSpec) -> None:
        self._shard, self._spec = shard, spec
        self._sub_groups = [
            (
                group,
                [
                    _Pieces([v[i] for i in members], spec.dp // len(group.variants))
                    for v in group.variants
                ],
            )
            for group in shard.optimizer.groups
            for members in self._cut(group)
        ]
        self.stored_groups = [variants[0].parameters for _, variants in self._sub_groups]

    def _cut(self, group: Group) -> Iterator[list[int]]:
        """By the model's types, in the order of their names, and then by size."""
        parameters, config = group.parameters, self._spec.config
        dtypes = [
            (self._shard.model_dtypes.get(p.name) or config.model_dtype).name for p in parameters
        ]
        for dtype in sorted(set(dtypes)):
            members = [index for index, own in enumerate(dtypes) if own == dtype]
            sizes = [parameters[index].numel for index in members]
            ranks = self._spec.dp // len(group.variants)
            for span in zero_partitions.sub_groups(sizes, ranks, config.sub_group_size):
                yield members[span.start : span.stop]

    def _partition_group(self, number: int, group: Group, rank: int) -> dict[str, Any]:
        saved = self._shard.optimizer.extras[stage3.PARTITION_GROUPS_KEY]
        alike = next(s for s in saved if (stage3.EXPERT_FAMILY in s["families"]) == group.is_expert)
        ep, position = self._spec.place(len(group.variants), rank)
        holders = self._spec.holders(len(group.variants))[ep]
        return {
            **alike,
            "sub_group": number,
            "partition_count": len(holders),
            "partition_rank": position,
            "partition_ranks": list(holders),
        }

    def _static_loss_scale(self) -> dict[str, Any]:
        """Stage 3 demands one, and optimizers that scale nothing save none."""
        scale = float(self._spec.config.get("fp16", "loss_scale") or 1)
        scaler = new_object(
            "deepspeed.runtime.fp16.loss_scaler", "LossScaler", cur_scale=scale, dynamic=False
        )
        return {"loss_scaler": scaler, "dynamic_loss_scale": False, "overflow": False}

    def state_of(self, rank: int) -> dict[str, Any]:
        optimizer, weights, states = self._shard.optimizer, [], {}
        settings = [{**group, "params": []} for group in optimizer.settings]
        for number, (group, variants) in enumerate(self._sub_groups):
            ep, position = self._spec.place(len(variants), rank)
            tensors = variants[ep].of_rank(position)
            weights.append(tensors.pop(WEIGHT))
            if own := variants[ep].shared.scalars() | tensors:
                states[number] = own
            settings[group.index]["params"].append(number)
        state = self._static_loss_scale()
        state |= {k: value for k, value in optimizer.extras.items() if k not in _OF_OTHER_STAGES}
        state |= {
            "zero_stage": saved_stage(3),
            "partition_count": self._spec.dp,
            stage3.STATES_KEY: {"state": states, "param_groups": settings},
            stage3.WEIGHTS_KEY: weights,
        }
        if state.get(stage3.PARTITION_GROUPS_KEY):
            state[stage3.PARTITION_GROUPS_KEY] = [
                self._partition_group(number, group, rank)
                for number, (group, _) in enumerate(self._sub_groups)
            ]
        return state
