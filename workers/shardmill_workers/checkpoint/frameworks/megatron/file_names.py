"""The names by which Megatron's checkpoints are known."""

import re

from shardmill_workers.checkpoint.containers.folder import Folder

BACKEND_FILE, COMMON_FILE = "metadata.json", "common.pt"
MODEL_FOLDER = "huggingface"
RANK_FOLDER = re.compile(r"mp_rank_\d\d+(_\d{3,}){0,2}")


def is_legacy(folder: Folder) -> bool:
    return any(map(RANK_FOLDER.fullmatch, folder.folders))
