"""A model's config, tokenizer and code: all that `save_pretrained` writes but the weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill_workers.checkpoint.containers.folder import (
    Folder,
    blame_file,
    read_json,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.areas import matches
from shardmill_workers.storage import FileInfo, Listing, locations
from shardmill_workers.storage.scope import is_allowed
from shardmill_workers.transfer.content import Constant, Content

CONFIG_FILE = "config.json"
_WANTED = (
    CONFIG_FILE,
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)


@dataclass
class ModelFiles:
    origin: str
    config: dict[str, Any] | None
    files: dict[str, FileInfo | bytes]
    """Bytes for what came from the hub, whose cache lies outside a daemon's roots."""
    broken: Sequence[str] = ()

    def contents(self, reader: Reader) -> dict[str, Content]:
        refuse_broken_links(self.broken)
        return {
            name: Constant(file) if isinstance(file, bytes) else reader.whole_file(file)
            for name, file in self.files.items()
        }


async def read_model_files(location: str) -> ModelFiles:
    folder = (
        await Folder.read(location)
        if is_allowed(location)
        else Folder(location, Listing([], [], []))
    )
    files = {name: file for name, file in folder.files.items() if matches(name, _WANTED)}
    config = await read_json(files[CONFIG_FILE]) if CONFIG_FILE in files else None
    broken = [link for link in folder.listing.broken if matches(locations.name(link), _WANTED)]
    return ModelFiles(location, config, {**files}, broken)


async def find_model_files(model: str) -> ModelFiles:
    """Those of `--model`: a folder, or a name on the hub."""
    if locations.is_hub_name(model):
        from shardmill_workers.storage.hub_download import download

        paths = (await download(model, _WANTED)).iterdir()
        files = {path.name: path.read_bytes() for path in paths if matches(path.name, _WANTED)}
        with blame_file(f"the {CONFIG_FILE} of {model}", "JSON is written"):
            found = ModelFiles(model, json.loads(files[CONFIG_FILE]), {**files})
    else:
        found = await read_model_files(model)
    if found.config is None:
        raise ShardmillError(f"{model} (--model) has no {CONFIG_FILE}")
    return found
