"""The part of each global batch that is this rank's."""

import os
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from shardmill.loader._errors import SettingsError, whole_number
from shardmill.loader._shuffle import Numbers

# What torchrun and DeepSpeed, Open MPI, MPICH and srun tell the processes that they start.
_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LARGEST_BATCH = 1 << 24


@dataclass(frozen=True)
class Share:
    rank: int
    global_batch: int
    rows: int
    """This rank's samples in one step."""
    micro_batch: int

    def positions(self, rows: Numbers) -> Numbers:
        """Where this rank's samples stand in the global order; both count from a step's start."""
        return rows // self.rows * self.global_batch + self.rank * self.rows + rows % self.rows


def find_share(
    global_batch_size: int,
    micro_batch_size: int | None,
    rank: int | None,
    world_size: int | None,
    process_group: Any,
) -> Share:
    rank, world_size = _find_rank(rank, world_size, process_group)
    size = whole_number("global_batch_size", global_batch_size, 1, _LARGEST_BATCH)
    rows, rest = divmod(size, world_size)
    if rest:
        near = " or ".join(str(count * world_size) for count in (rows, rows + 1) if count)
        raise SettingsError(
            f"global_batch_size {size} is not divisible by world_size {world_size}; use {near}, "
            "which a resume may do without losing or repeating a sample",
            "global_batch_size",
        )
    micro = whole_number(
        "micro_batch_size", rows if micro_batch_size is None else micro_batch_size, 1
    )
    if rows % micro:
        raise SettingsError(
            f"micro_batch_size {micro} does not divide a rank's {rows} samples of a step "
            f"(global_batch_size {size} over world_size {world_size})",
            "micro_batch_size",
        )
    return Share(rank, size, rows, micro)


def refuse_second_split(share: Share) -> None:
    """Accelerate would deal this rank's share out to all ranks, and so skip the other shares."""
    if share.rows < share.global_batch and "accelerate.data_loader" in sys.modules:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "accelerate.data_loader" in callers:
            raise SettingsError(
                "Accelerate would split this rank's batches among the ranks again, and skip data; "
                "use shardmill.loader.trainer.TokenTrainer, or iterate over the loader itself"
            )


def _find_rank(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    import torch.distributed as dist

    if group is not None:
        if rank is not None or world_size is not None:
            raise SettingsError("pass either process_group, or rank and world_size, not both")
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise SettingsError("this process is not a member of process_group", "process_group")
    elif rank is None and world_size is None:
        counts = [int(v) for name in _PROCESS_COUNTS if (v := os.getenv(name, "")).isdecimal()]
        if dist.is_available() and dist.is_initialized():
            counts = [dist.get_world_size()]
        if counts and counts[0] > 1:
            raise SettingsError(
                f"this is one of {counts[0]} processes: pass the data-parallel rank and "
                "world_size, or that process_group. The global rank is not assumed, because "
                "tensor-parallel peers need the same batch",
                "rank",
            )
        return 0, 1
    elif rank is None or world_size is None:
        raise SettingsError("pass both rank and world_size, those of the data-parallel group")
    world_size = whole_number("world_size", world_size, 1)
    return whole_number("rank", rank, 0, world_size - 1), world_size
