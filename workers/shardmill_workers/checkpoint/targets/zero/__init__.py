"""An ordinary ZeRO checkpoint for another number of ranks, or another stage."""

from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.folder import model_file_name, optimizer_file_name
from shardmill_workers.checkpoint.layouts.stage3 import STATES_KEY
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.targets.zero import batch
from shardmill_workers.checkpoint.targets.zero.flat import FlatPartitioner
from shardmill_workers.checkpoint.targets.zero.goal import Goal, choose_goal
from shardmill_workers.checkpoint.targets.zero.model_states import model_state_files
from shardmill_workers.checkpoint.targets.zero.stage3 import Stage3Partitioner
from shardmill_workers.checkpoint.tensors import torch_file
from shardmill_workers.transfer.outputs import Output

POINTER = "latest"


def _shard_files(checkpoint: Checkpoint, goal: Goal, mp: int) -> list[Output]:
    shard, file = checkpoint.shards[mp], checkpoint.model_states[mp]
    partitioner = (Stage3Partitioner if goal.layout == "stage3" else FlatPartitioner)(shard, goal)
    outputs = model_state_files(checkpoint, goal, mp, partitioner.stored_groups)
    common = {"ds_config": goal.saved_config, "ds_version": file.tree.get("ds_version")}
    remembered, is_bf16 = batch.remembered(checkpoint), checkpoint.is_bf16
    for rank in range(goal.dp):
        state, name = (
            partitioner.state_of(rank) | remembered,
            optimizer_file_name(rank, mp, is_bf16),
        )
        outputs.append(Output(name, torch_file({STATES_KEY: state, **common})))
    return outputs


def write_zero(checkpoint: Checkpoint, dp: int, stage: int | None) -> Product:
    goal = choose_goal(checkpoint, dp, stage)
    outputs = [
        o for mp in range(len(checkpoint.shards)) for o in _shard_files(checkpoint, goal, mp)
    ]
    outputs += [Output(file.name, torch_file(file.tree)) for file in checkpoint.side_files]
    marker = model_file_name(0, 0 if goal.stage == 3 else None)
    product = Product(outputs, [marker], POINTER, {"dp": dp, "stage": goal.stage}, goal.warnings)
    product.rivals = ["*_states.pt", "zero/*"]
    batch.advise(product, checkpoint, dp)
    return product
