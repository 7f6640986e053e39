"""What the scripts that run on several gloo ranks share."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
os.environ.update(MASTER_ADDR="127.0.0.1")  # Accelerate asks for it, though ranks meet in a file
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import torch.distributed as dist


def use_judges():
    """Make the packages of judges.txt importable. They bring a `tests` of their own."""
    sys.path.append(str(Path(sys.prefix) / "judges"))


def verl_manager():
    use_judges()
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    return FSDPCheckpointManager


def _as_rank(rank, count, meeting, work, options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=count)
    work(options)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort a process that ends in order


def on_ranks(count, work, options):
    """Forked ranks share the slow imports. If one fails, torch ends the others."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (count, f"{scratch}/meeting", work, options)
        torch.multiprocessing.start_processes(_as_rank, arguments, count, start_method="fork")
