"""A model's config, tokenizer and code: all that `save_pretrained` writes but the weights."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardmill_workers.checkpoint.containers.folder import (
    MOST_JSON_BYTES,
    POINTERS,
    RECORD_FILE,
    TRAINER_STATE,
    Folder,
    parse_json,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.formats.small_files import parse_json_object, read_small_file
from shardmill_workers.formats.text import decode_text
from shardmill_workers.pipeline.areas import matches
from shardmill_workers.storage import FileInfo, Listing, locations
from shardmill_workers.storage.scope import is_allowed
from shardmill_workers.transfer.content import Constant, Content

CONFIG_FILE = "config.json"
OTHER_EXPORTS = ("onnx", "openvino", "coreml", "original", "metal")
"""The folders in which a repository has the same weights for other runtimes."""
_WEIGHTS = "safetensors bin pt pth ckpt h5 msgpack ot onnx onnx_data gguf tflite distcp index.json"
_NO_PART = "pkl log out err jsonl parquet arrow csv idx pem key env sh sbatch zip tar gz zst pyc"
NEVER_WANTED = (
    *(f"*.{ending}" for ending in _NO_PART.split()),
    *(".*", "events.out.*", "wandb*", RECORD_FILE, TRAINER_STATE, *POINTERS),
)
_UNWANTED = (
    *NEVER_WANTED,
    *(f"*.{ending}" for ending in _WEIGHTS.split()),
    *("*.pt-*", "zero_to_fp32.py", "adapter_config.json", "fsdp_config.json", "metadata.json"),
)
_TOKENIZERS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "vocab*"),
    *("merges.txt", "*.model", "*.spm", "*.tiktoken", "normalizer.json", "*processor_config.json"),
)
_MODEL_CARD = "README.md"


def _is_wanted(name: str) -> bool:
    return not matches(name, _UNWANTED) or name.startswith(("tokenizer.", "vocab."))


@dataclass
class ModelFiles:
    origin: str
    config: dict[str, Any] | None
    files: dict[str, FileInfo | bytes]
    """Bytes for what came from the hub, whose cache lies outside a daemon's roots."""
    broken: Sequence[str] = ()
    folder: Folder | None = None
    """The one whose subfolders may be parts of the model too."""

    def contents(self, reader: Reader) -> dict[str, Content]:
        refuse_broken_links(self.broken)
        return {
            name: Constant(file) if isinstance(file, bytes) else reader.whole_file(file)
            for name, file in self.files.items()
        }

    async def under(self, location: str) -> "ModelFiles":
        """With the tokenizer that lies in another folder, if any does, in place of its own."""
        other = await read_model_files(location)
        theirs = {name: file for name, file in other.files.items() if matches(name, _TOKENIZERS)}
        stale = _TOKENIZERS[:-1] if "tokenizer_config.json" in theirs else ()
        kept = {name: file for name, file in self.files.items() if not matches(name, stale)}
        return replace(self, files=kept | theirs)


async def read_model_files(location: str) -> ModelFiles:
    """A folder without a config may be anything, so only its tokenizer is taken."""
    is_open = is_allowed(location)
    folder = await Folder.read(location) if is_open else Folder(location, Listing([], [], []))
    is_model = not folder.files.keys().isdisjoint((CONFIG_FILE, "adapter_config.json"))

    def is_wanted(name: str) -> bool:
        return _is_wanted(name) and (is_model or matches(name, (CONFIG_FILE, *_TOKENIZERS)))

    files = {name: file for name, file in folder.files.items() if is_wanted(name)}
    broken = [link for link in folder.listing.broken if is_wanted(locations.name(link))]
    found = ModelFiles(location, None, {**files}, broken, folder if is_model else None)
    if file := files.get(CONFIG_FILE):
        data = await read_small_file(file, MOST_JSON_BYTES)
        found.config = parse_json(data, file.location)
        if (plain := decode_text(data, file.location).encode()) != data:
            found.files[CONFIG_FILE] = plain  # transformers reads no byte order mark
    return found


async def _from_hub(model: str) -> dict[str, bytes]:
    from shardmill_workers.storage import hub_download
    from shardmill_workers.storage.hub_client import HubClient, Place

    name, failure = model.partition("@")[0], f"cannot fetch {model} from the hub"
    folder = await hub_download.download(model, [CONFIG_FILE])
    place = Place("model", name, folder.name)
    paths = []
    with suppress(StorageError):  # offline, what the cache has will do
        entries = await HubClient().tree(place, failure, recursive=True)
        paths = [entry["path"] for entry in entries if entry["type"] == "file"]
    for path in filter(_is_part_of_repository, paths):
        await asyncio.to_thread(hub_download.fetch_file, place._replace(path=path), failure)
    cached = (str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        path: Path(folder, path).read_bytes() for path in filter(_is_part_of_repository, cached)
    }


def _is_part_of_repository(path: str) -> bool:
    """Below the top, those are further templates, and the numbered modules of an embedder."""
    top, _, rest = path.partition("/")
    if not rest:
        return _is_wanted(path)
    is_part = matches(top, ("additional_chat_templates", "[0-9]*_*"))
    return is_part and locations.is_safe_relative(path) and not matches(rest, NEVER_WANTED)


async def find_model_files(model: str) -> ModelFiles:
    """Those of `--model`: a folder, or a name on the hub. Its card is of another model."""
    if locations.is_hub_name(model):
        files = await _from_hub(model)
        text = files.get(CONFIG_FILE)
        config = parse_json_object(text, f"the {CONFIG_FILE} of {model}") if text else None
        found = ModelFiles(model, config, {**files})
    else:
        found = await read_model_files(model)
    if found.config is None:
        raise ShardmillError(f"the model {model} has no {CONFIG_FILE}")
    found.files.pop(_MODEL_CARD, None)
    return found


async def place_of(name: str, revision: object) -> str:
    """Of a model that a file names: a folder if there is one, or else a name on the hub."""
    location = locations.normalize(name)
    if locations.is_hub_name(name) and (
        not is_allowed(location) or (await Folder.read(location)).is_empty
    ):
        return f"{name}@{revision}" if revision else name
    return location


async def find_base_config(name: str, revision: object) -> dict[str, Any] | None:
    if not locations.is_hub_name(place := await place_of(name, revision)):
        return (await read_model_files(place)).config
    from shardmill_workers.storage.hub_download import download

    text = (await download(place, [CONFIG_FILE]) / CONFIG_FILE).read_bytes()
    return parse_json_object(text, f"the {CONFIG_FILE} of {place}")


async def find_weights(model: str) -> str:
    """The folder with a model's weights. A daemon, whose roots lack the cache, reads the hub."""
    if not locations.is_hub_name(model):
        return model
    from huggingface_hub.constants import HF_HUB_CACHE

    from shardmill_workers.storage.hub_download import download

    if not is_allowed(HF_HUB_CACHE):
        return locations.normalize(f"hf://{model}")
    try:
        return str(await download(model, ["model.safetensors*", "model-*.safetensors"]))
    except StorageError as error:
        with suppress(StorageError):
            return str(await download(model, ["pytorch_model*.bin*"]))
        raise error
