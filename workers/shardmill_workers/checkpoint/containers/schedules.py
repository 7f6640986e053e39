"""The state of a learning-rate schedule, for a run in another framework than the one that saved."""

from typing import Any

from shardmill_workers.checkpoint.state import TrainingState, plain_settings


def portable_schedule(state: TrainingState) -> dict[str, Any]:
    """What torch's schedulers and DeepSpeed's both load, so that neither warms up anew."""
    saved = state.scheduler if isinstance(state.scheduler, dict) else {}
    last = saved.get("last_batch_iteration")
    count = saved.get("last_epoch", last + 1 if type(last) is int else state.step)
    count = count if type(count) is int else 0
    rates = [plain_settings(group)["lr"] for group in state.groups if "lr" in group]
    return {
        "last_epoch": count,
        "_step_count": count + 1,
        "last_batch_iteration": count - 1,
        "lr_lambdas": [None] * len(rates),
        **({"_last_lr": rates} if rates else {}),
        **saved,
    }
