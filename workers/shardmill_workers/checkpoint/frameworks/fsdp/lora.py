"""Of a PEFT run, the Trainer saves only the adapter, and under the keys of PEFT's file.

Its optimizer keeps the live names, which hold the adapter's own name too.
"""

from collections.abc import Collection

from shardmill_workers.checkpoint.architectures.peft_names import OF_A_FILE, TUNED, file_key
from shardmill_workers.checkpoint.containers.dcp import Path
from shardmill_workers.checkpoint.containers.optimizer_dicts import find_optimizers
from shardmill_workers.checkpoint.containers.state_dicts import Leaves


def is_adapter_alone(names: Collection[str]) -> bool:
    inside = (name for name in names if name.startswith("base_model."))
    has_adapter = any(TUNED.search(name) or OF_A_FILE.search(name) for name in inside)
    return has_adapter and not any(".base_layer." in name for name in names)


def with_live_names(leaves: Leaves) -> Leaves:
    listed = (str(name) for saved in find_optimizers(leaves)[0].values() for name in saved.states)
    live: dict[Path, Path] = {
        ("model", file_key(name)): ("model", name)
        for name in listed
        if ("model", name) not in leaves
    }
    return {live.get(path, path): value for path, value in leaves.items()}
