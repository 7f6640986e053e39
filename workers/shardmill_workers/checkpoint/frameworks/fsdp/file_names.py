"""The names by which the checkpoints of Accelerate and verl are known."""

import re

from shardmill_workers.checkpoint.containers.folder import Folder

MODEL_FOLDER, OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"
VERL_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d+)_rank_\d+\.pt")


def is_accelerate(folder: Folder) -> bool:
    """Without FSDP too, Accelerate saves an `optimizer.bin`, beside weights of other names."""
    names = (*folder.files, *folder.folders)
    if OPTIMIZER_FOLDER in names or any(name.startswith("pytorch_model_fsdp") for name in names):
        return True
    return "optimizer.bin" in names and not any("model" in name for name in names)


def is_verl(folder: Folder) -> bool:
    return any(map(VERL_FILE.fullmatch, folder.files))
