"""An ordinary ZeRO checkpoint for another number of ranks, or another stage."""

from shardmill_workers.checkpoint.containers.folder import LATEST
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.stage3 import STATES_KEY
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import (
    model_file_name,
    optimizer_file_name,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing import batch
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.flat import FlatPartitioner
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.model_states import model_state_files
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.stage3 import Stage3Partitioner
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.zero_spec import (
    ZeroSpec,
    choose_spec,
)
from shardmill_workers.transfer.outputs import Output


def _shard_files(checkpoint: Checkpoint, spec: ZeroSpec, mp: int) -> list[Output]:
    shard, file = checkpoint.shards[mp], checkpoint.model_states[mp]
    partitioner = (Stage3Partitioner if spec.layout == "stage3" else FlatPartitioner)(shard, spec)
    outputs = model_state_files(checkpoint, spec, mp, partitioner.stored_groups)
    common = {"ds_config": spec.saved_config, "ds_version": file.tree.get("ds_version")}
    remembered, is_bf16 = batch.remembered(checkpoint), checkpoint.is_bf16
    for rank in range(spec.dp):
        state, name = (
            partitioner.state_of(rank) | remembered,
            optimizer_file_name(rank, mp, is_bf16),
        )
        outputs.append(Output(name, torch_file({STATES_KEY: state, **common})))
    return outputs


def write_zero(checkpoint: Checkpoint, dp: int, stage: int | None) -> OutputFiles:
    spec = choose_spec(checkpoint, dp, stage)
    outputs = [
        o for mp in range(len(checkpoint.shards)) for o in _shard_files(checkpoint, spec, mp)
    ]
    outputs += [Output(file.name, torch_file(file.tree)) for file in checkpoint.side_files]
    marker = model_file_name(0, 0 if spec.stage == 3 else None)
    files = OutputFiles(outputs, [marker], LATEST, {"dp": dp, "stage": spec.stage}, spec.warnings)
    files.rivals = ["*_states.pt", "zero/*"]
    batch.advise(files, checkpoint, dp)
    return files
