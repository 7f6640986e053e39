"""What `inspect` tells of a DeepSpeed checkpoint, beyond what it tells of any."""

from typing import Any

from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.storage import locations


def _stated(metadata: dict[str, Any]) -> dict[str, Any]:
    """What the model states alone say."""
    sizes, config = (
        metadata.get("checkpoint_parallel_dimensions"),
        Config(metadata.get("ds_config")),
    )
    sizes = sizes if isinstance(sizes, dict) else {}
    return {
        "deepspeed_version": metadata.get("ds_version"),
        "step": metadata.get("global_steps"),
        "stage": config.zero("stage"),
        "dp": metadata.get("dp_world_size"),
        "tp": sizes.get("tp_degree"),
        "pp": sizes.get("pp_degree"),
        "optimizer_name": config.get("optimizer", "type"),
    }


def _ranks(folder: TagFolder, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
    ranks = []
    for (mp, dp), file in sorted(folder.optimizer_files.items()):
        name = locations.name(file.location)
        optimizer = checkpoint.shards[mp].optimizer if checkpoint else None
        counts = {
            "elements": optimizer.held[name] if optimizer else None,
            "padding": optimizer.padding[name] if optimizer else None,
        }
        ranks.append({"mp": mp, "dp": dp, "file": name, "bytes": file.size, **counts})
    return ranks


def facts(folder: TagFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        **_stated(checkpoint.metadata),
        **{key: getattr(checkpoint, key) for key in ("layout", "stage", "dp", "tp", "pp", "ep")},
        "padding": sum(shard.optimizer.padding.total() for shard in checkpoint.shards),
        "ranks": _ranks(folder, checkpoint),
    }


async def incomplete_facts(folder: TagFolder) -> dict[str, Any]:
    found: dict[str, Any] = {"ranks": _ranks(folder, None)}
    for first in list((folder.model_files or folder.stage3_model_files).values())[:1]:
        with blame_file(first.location):
            found |= _stated((await Reader().open(first)).tree)
    return found
