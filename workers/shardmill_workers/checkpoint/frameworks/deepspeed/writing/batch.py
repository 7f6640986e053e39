"""The micro-batch and accumulation that keep a run's global batch on another number of ranks."""

from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint

_REMEMBERED_KEY = "global_batch_size"
"""Among a reshard's optimizer state, since its saved config is for another number of ranks."""
_MICRO_KEY = "train_micro_batch_size_per_gpu"
_MOST_MICRO_BATCH = 1 << 20


def _global_batch(checkpoint: Checkpoint) -> int | None:
    config, kept = checkpoint.config, checkpoint.shards[0].optimizer.extras.get(_REMEMBERED_KEY)
    if stated := (kept if type(kept) is int else config.count("train_batch_size")):
        return stated
    if micro := config.count(_MICRO_KEY):
        return micro * (config.count("gradient_accumulation_steps") or 1) * checkpoint.dp
    samples, step = checkpoint.metadata.get("global_samples"), checkpoint.step
    return samples // step if type(samples) is int and step and not samples % step else None


def remembered(checkpoint: Checkpoint) -> dict[str, int]:
    size = _global_batch(checkpoint)
    return {_REMEMBERED_KEY: size} if size else {}


def advise(files: OutputFiles, checkpoint: Checkpoint, dp: int) -> None:
    size, config = _global_batch(checkpoint), checkpoint.config
    files.result["batch"] = None
    if not size:
        files.warnings.append("the checkpoint does not tell its global batch; keep it yourself")
    elif size % dp:
        nearest = [str(n) for n in (size - size % dp, size - size % dp + dp) if n]
        files.warnings.append(
            f"no micro-batch and accumulation keep the global batch of {size} on {dp} ranks; "
            f"the nearest is {' or '.join(nearest)}"
        )
    else:
        share = size // dp
        accumulation = config.count("gradient_accumulation_steps") or 1
        before = config.count(_MICRO_KEY) or max(size // (checkpoint.dp * accumulation), 1)
        # No larger than before, which is known to fit in memory.
        largest = min(before, share, _MOST_MICRO_BATCH)
        micro = next(count for count in range(largest, 0, -1) if share % count == 0)
        files.result["batch"] = {"global": size, "micro": micro, "accumulation": share // micro}
