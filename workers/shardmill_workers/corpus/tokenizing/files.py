"""Fetches a tokenizer's files from the hub or from storage. None of them is code."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from shardmill_workers import storage
from shardmill_workers.corpus.request import is_hub_name
from shardmill_workers.corpus.sources import read_small_file
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import is_allowed

DEFINITION = "tokenizer.json"
TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
MODEL_CONFIGS = ("config.json", "generation_config.json")

_LARGEST_FILE = 256 * MIB


@dataclass(frozen=True)
class TokenizerFiles:
    definition: bytes
    configs: dict[str, bytes]
    """By file name; only those that exist."""


async def read_required(location: str) -> bytes:
    file = await storage.stat(location)
    if file is None:
        raise StorageError(f"{location} does not exist, or is not a file")
    return await read_small_file(file, _LARGEST_FILE)


async def fetch(tokenizer: str) -> TokenizerFiles:
    names = (DEFINITION, *TOKENIZER_CONFIGS, *MODEL_CONFIGS)
    if is_hub_name(tokenizer):
        found = await asyncio.to_thread(_download, tokenizer, names)
    elif await storage.stat(tokenizer) is None:
        found = await _read_folder(tokenizer, names)
        if not found and not any(await storage.list_folder(tokenizer)):
            raise StorageError(f"the tokenizer {tokenizer} does not exist")
    elif locations.name(tokenizer) == DEFINITION:
        found = await _read_folder(locations.parent(tokenizer), names)
    else:  # under another name, nothing says that the configs beside it are its own
        found = {DEFINITION: await read_required(tokenizer)}
    if DEFINITION not in found:
        raise ShardmillError(
            f"{tokenizer} has no {DEFINITION}; make one with transformers "
            "(AutoTokenizer.from_pretrained(...).save_pretrained(...)), "
            "or pass --vocab-file and --merge-file"
        )
    return TokenizerFiles(found.pop(DEFINITION), found)


async def _read_folder(folder: str, names: tuple[str, ...]) -> dict[str, bytes]:
    found = {}
    for name in names:
        location = locations.join(folder, name)
        if (name == DEFINITION or is_allowed(location)) and (file := await storage.stat(location)):
            found[name] = await read_small_file(file, _LARGEST_FILE)
    return found


def _download(tokenizer: str, names: tuple[str, ...]) -> dict[str, bytes]:
    """A snapshot gives all the files of one commit, and comes from the cache when offline."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    name, _, revision = tokenizer.partition("@")
    try:
        folder = snapshot_download(name, revision=revision or None, allow_patterns=list(names))
        return {n: path.read_bytes() for n in names if (path := Path(folder, n)).is_file()}
    except Exception as error:  # the kinds vary by release, and their messages name endpoints
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
        raise StorageError(
            f"the tokenizer {tokenizer} is no file or folder, and cannot be fetched from Hugging "
            f"Face ({cause}); check the name and the network, and set HF_TOKEN for a gated model"
        ) from None
