"""The names of the files that hold a model's or an adapter's weights."""

import re

from shardmill_workers.checkpoint.containers.folder import Folder

ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
FILE_NAMES = {
    "hf": ("model", ".safetensors"),
    "safetensors": ("model", ".safetensors"),
    "torch": ("pytorch_model", ".bin"),
}
PREFERRED = [
    *(stem + extension for stem, extension in FILE_NAMES.values()),
    *(ADAPTER_STEM + extension for _, extension in FILE_NAMES.values()),
]
"""In the order that `from_pretrained` prefers them."""
_NUMBERED = re.compile(r"(?:pytorch_)?model-\d+-of-\d+\.(?:safetensors|bin)")
OF_A_RANK = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


def holds_weights(folder: Folder) -> bool:
    return folder.chosen is not None or any(
        name.removesuffix(".index.json") in PREFERRED
        or _NUMBERED.fullmatch(name)
        or OF_A_RANK.fullmatch(name)
        for name in folder.files
    )
