"""Of a LoRA run, the Trainer saves only the adapter, and under the keys of PEFT's file.

Its optimizer keeps the live names, which hold the adapter's own name too.
"""

import re
from collections.abc import Collection

from shardmill_workers.checkpoint.containers.dcp import Path
from shardmill_workers.checkpoint.containers.optimizer_dicts import find_optimizers
from shardmill_workers.checkpoint.containers.state_dicts import Leaves

_NAMED_PART = re.compile(r"(?:\.modules_to_save|(\.lora_\w+))\.[^.]+")


def saved_name(live: str) -> str:
    key = _NAMED_PART.sub(r"\1", live, count=1)
    return key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def is_adapter_alone(names: Collection[str]) -> bool:
    is_lora = any(name.startswith("base_model.") and ".lora_" in name for name in names)
    return is_lora and not any(".base_layer." in name for name in names)


def with_live_names(leaves: Leaves) -> Leaves:
    listed = (str(name) for saved in find_optimizers(leaves)[0].values() for name in saved.states)
    live: dict[Path, Path] = {
        ("model", saved_name(name)): ("model", name)
        for name in listed
        if ("model", name) not in leaves
    }
    return {live.get(path, path): value for path, value in leaves.items()}
