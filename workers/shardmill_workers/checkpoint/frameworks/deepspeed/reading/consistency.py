"""Checks that the model states and the optimizer's files of a checkpoint are from one save."""

import re
from collections.abc import Sequence

from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint, Optimizer
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import ranks
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import read_module
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.checkpoint.tensor.sampling import rounds_to
from shardmill_workers.errors import DamagedFileError, name_some
from shardmill_workers.formats.dtypes import FLOAT32

_WEIGHTS_SAMPLED = 16
_LAST_TO_STEP_AT_START = (0, 13, 1)


def require_one_save(shard: TorchFile, model_states: TorchFile, dp: int, config: Config) -> None:
    stated = model_states.tree.get("dp_world_size", dp)
    if stated != dp and not config.count("zero_optimization", "mics_shard_size"):
        raise DamagedFileError(
            f"{model_states.location} is of {stated} ranks and {shard.name} of {dp}: {ranks.MIXED}"
        )
    if all(file.tree.get("ds_config") is not None for file in (shard, model_states)):
        ranks.require_agreement([model_states, shard], "ds_config", lambda f: f.tree["ds_config"])


def require_one_step(
    checkpoint: Checkpoint, optimizers: Sequence[Optimizer], grid: list[list[TorchFile]]
) -> None:
    """Compare the ranks that share no partitioned group: other stages, slices and experts."""
    for index in range(min(len(optimizer.groups) for optimizer in optimizers) if grid else 0):
        steps = [
            (files[0], as_number(variant[0].scalars.get("step")))
            for optimizer, files in zip(optimizers, grid, strict=True)
            for variant in optimizer.groups[index].variants
            if variant and "step" in variant[0].scalars
        ]
        if other := next((item for item in steps if item[1] != steps[0][1]), None):
            raise DamagedFileError(
                f"{steps[0][0].location} and the ranks of {other[0].name} disagree on the step of "
                f"group {index} ({steps[0][1]} and {other[1]}): {ranks.MIXED}"
            )


async def _check_each_ranks_weights(checkpoint: Checkpoint) -> None:
    """Without a step, only the model's own copy of the weights tells saves apart."""
    for file, shard in zip(checkpoint.model_states, checkpoint.shards, strict=True):
        held, masters = read_module(file).tensors, {p.name: p for p in shard.optimizer.parameters()}
        pairs = {
            rank: (masters[name].weight.flat_slice(at, (size,)), held[name].flat_slice(at, (size,)))
            for rank, (name, at, size) in shard.optimizer.leading.items()
            if name in held
        }
        agree = await rounds_to(list(pairs.values()))
        if others := [rank for rank, agrees in zip(pairs, agree, strict=True) if not agrees]:
            raise DamagedFileError(
                f"the weights in {file.location} are not those in {name_some(others)}: "
                f"{ranks.MIXED}"
            )


def _steps_at_start(checkpoint: Checkpoint) -> bool:
    """Some optimizers take one step on zeros, to make their states."""
    version = re.match(
        r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(checkpoint.metadata.get("ds_version"))
    )
    is_old = version is not None and tuple(map(int, version.groups())) <= _LAST_TO_STEP_AT_START
    return is_old or (checkpoint.layout == "stage0" and checkpoint.config.model_dtype != FLOAT32)


async def check_model_step(checkpoint: Checkpoint) -> None:
    """A restarted optimizer is at another step too, so refuse only if the weights also differ."""
    if checkpoint.optimizer_step is None and checkpoint.step:
        await _check_each_ranks_weights(checkpoint)
    taken, skipped = as_number(checkpoint.optimizer_step), checkpoint.metadata.get("skipped_steps")
    step, file = checkpoint.step, checkpoint.model_states[0]
    if type(taken) not in (int, float) or type(skipped) is not int or step is None:
        return
    if step - skipped <= taken <= step:
        return
    found = f"{file.location} is at step {step} but the optimizer at {taken:g}"
    held = read_module(file).tensors
    trained = checkpoint.shards[0].optimizer.parameters()
    pairs = [(p.weight, held[p.name]) for p in trained if p.name in held and held[p.name].numel]
    if not all(await rounds_to(pairs[:_WEIGHTS_SAMPLED])):
        raise DamagedFileError(f"{found}, and their weights differ: {ranks.MIXED}")
    if not (_steps_at_start(checkpoint) and step - skipped <= taken - 1 <= step):
        checkpoint.warnings.append(f"{found}; unless it was restarted, they are not from one save")


def warn_of_gaps(checkpoint: Checkpoint) -> None:
    if unchecked := [file.name for file in checkpoint.files if not file.has_crcs]:
        checkpoint.warnings.append(
            f"saved without CRCs, so damage to their data cannot be seen: {name_some(unchecked)}"
        )
    shard = checkpoint.shards[0]
    first = shard.optimizer
    known = {*shard.aliases, *(p.name for p in (*first.parameters(), *shard.untrained))}
    # A tied name stays in the state dict when its frozen weight is left out.
    if (
        checkpoint.layout == "stage3"
        and not checkpoint.excludes_frozen
        and (lost := [n for n in shard.model_dtypes if n not in known])
    ):
        checkpoint.warnings.append(
            f"neither trained nor frozen, so stage 3 saved no values for them: {name_some(lost)}"
        )
    if checkpoint.layout == "elastic":
        checkpoint.warnings.append(
            "an elastic checkpoint records no learning rate or other group settings, so the new "
            "run must set its own"
        )
    if checkpoint.layout == "stage0" and any(p.weight.dtype.size < 4 for p in first.parameters()):
        checkpoint.warnings.append(
            "no fp32 master weights were found in this stage 0 checkpoint, so the weights are the "
            "model's own 16-bit ones"
        )
