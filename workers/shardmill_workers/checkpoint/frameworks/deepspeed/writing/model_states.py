"""The model states of a reshard. Buffers and client state are those of data-parallel rank 0."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from shardmill_workers.checkpoint.containers.torch_writer import TorchTemplate, torch_file
from shardmill_workers.checkpoint.frameworks.deepspeed.description import (
    Checkpoint,
    ModelSlice,
    pickled_shapes,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.experts import AUTOEP_KEY
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import model_file_name
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import INFO_KEY
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.zero_spec import ZeroSpec
from shardmill_workers.checkpoint.frameworks.deepspeed.zero_partitions import piece_size
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor import Tensor, zeros
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.formats.torch_pickle import new_tensor
from shardmill_workers.transfer.content import Content
from shardmill_workers.transfer.outputs import Output


def _with_module(tree: dict[str, Any], shard: ModelSlice, spec: ZeroSpec) -> dict[str, Any]:
    """Stage 3 keeps empty tensors in place of the weights, and the other stages whole ones."""
    frozen = [parameter for parameter in shard.untrained if parameter.role == "frozen"]
    weights = {}
    for parameter in (*shard.optimizer.parameters(), *frozen):
        own = parameter.weight.dtype if parameter.role == "frozen" else spec.config.model_dtype
        dtype = shard.model_dtypes.get(parameter.name, own)
        empty = zeros(dtype, (0,))
        weight = empty if spec.stage == 3 else parameter.weight.cast(dtype, parameter.name)
        weights[parameter.name] = pickled(weight)
    module = Ordered(tree["module"])
    module.states = getattr(tree["module"], "states", ())
    tied = {name: weights[stored] for name, stored in shard.aliases.items() if stored in weights}
    module |= {shard.saved_names.get(name, name): value for name, value in (weights | tied).items()}
    changes: dict[str, Any] = {"module": module, "shared_params": dict(shard.aliases)}
    if frozen:
        changes["frozen_param_shapes"] = pickled_shapes(frozen)
        changes["frozen_param_fragments"] = Ordered((p.name, weights[p.name]) for p in frozen)
    elif tree.get("frozen_param_shapes") is not None:
        changes["frozen_param_fragments"] = Ordered()
    return tree | changes


def _expert_layer(layer: dict[str, Any], spec: ZeroSpec, rank: int) -> dict[str, Any]:
    ep_rank, position = spec.place(layer["ep_size"], rank)
    own = {
        "ep_rank": ep_rank,
        "expert_data_parallel_rank": position,
        "expert_data_parallel_world_size": spec.dp // layer["ep_size"],
        "global_expert_start": ep_rank * layer["num_local_experts"],
        "global_expert_end": (ep_rank + 1) * layer["num_local_experts"],
    }
    return {key: own.get(key, value) for key, value in layer.items()}


def _with_own_experts(tree: dict[str, Any], spec: ZeroSpec, rank: int) -> dict[str, Any]:
    layers = {AUTOEP_KEY: [_expert_layer(layer, spec, rank) for layer in tree[AUTOEP_KEY]]}
    info = tree.get(INFO_KEY) or {}
    return tree | layers | ({INFO_KEY: info | layers} if AUTOEP_KEY in info else {})


def _content_for(rank: int, ranks: int, data: Content | Tensor) -> Content:
    """A tensor stands for each rank's own piece of it."""
    if not isinstance(data, Tensor):
        return data
    piece = piece_size(data.numel, ranks)
    return data.flat_slice(rank * piece, (piece,)).content


def _stage3_files(tree: dict[str, Any], shard: ModelSlice, spec: ZeroSpec, mp: int) -> list[Output]:
    if frozen := [parameter for parameter in shard.untrained if parameter.role == "frozen"]:
        tree["frozen_param_fragments"] = Ordered(
            (p.name, new_tensor(p.weight.dtype, (piece_size(p.numel, spec.dp),), p.weight))
            for p in frozen
        )
    template, outputs = TorchTemplate(tree), []
    for rank in range(spec.dp):
        if tree.get(AUTOEP_KEY):
            template = TorchTemplate(_with_own_experts(tree, spec, rank))
        segments = template.lazy_segments(partial(_content_for, rank, spec.dp))
        outputs.append(Output(model_file_name(mp, rank), segments))
    return outputs


def model_state_files(
    checkpoint: Checkpoint, spec: ZeroSpec, mp: int, stored_groups: Sequence[Sequence[Parameter]]
) -> list[Output]:
    shard = checkpoint.shards[mp]
    tree = checkpoint.model_states[mp].tree | {
        "optimizer": None,
        "param_shapes": [pickled_shapes(group) for group in stored_groups],
        "dp_world_size": spec.dp,
        "ds_config": spec.saved_config,
    }
    if checkpoint.layout == "universal" or (spec.stage == 3) != (checkpoint.stage == 3):
        tree = _with_module(tree, shard, spec)
    if checkpoint.stage < 2 <= spec.stage and not checkpoint.excludes_frozen:
        # Stage 1 lists none, which under the other stages would mean that they were left out.
        frozen = (parameter for parameter in shard.untrained if parameter.role == "frozen")
        tree["frozen_param_shapes"] = pickled_shapes(frozen)
    if spec.stage == 3:
        return _stage3_files(tree, shard, spec, mp)
    return [Output(model_file_name(mp), torch_file(tree))]
