"""The state of a learning-rate schedule, for a run in another framework than the one that saved."""

from collections.abc import Sequence
from typing import Any

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.state import TrainingState, plain_settings
from shardmill_workers.transfer.outputs import Output

SCHEDULER_FILE = "scheduler.pt"
"""The Trainer's."""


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


def regrouped(schedule: Any, count: int, groups: Sequence[int]) -> Any:
    """torch's lists have an item for each of `count` groups, of which `groups` are kept."""
    if not isinstance(schedule, dict):
        return schedule
    return {
        key: [value[i] for i in groups] if type(value) is list and len(value) == count else value
        for key, value in schedule.items()
    }


async def regrouped_file(
    home: str, count: int, groups: Sequence[int], reader: Reader
) -> list[Output]:
    """The Trainer's file anew, if there is one and the groups have changed."""
    if list(groups) == list(range(count)):
        return []
    if (file := (await Folder.read(home)).files.get(SCHEDULER_FILE)) is None:
        return []
    tree = regrouped((await reader.open(file)).tree, count, groups)
    return [Output(SCHEDULER_FILE, torch_file(tree))]
