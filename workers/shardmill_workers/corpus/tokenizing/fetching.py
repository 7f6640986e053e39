"""Fetches a tokenizer's files from the hub or from storage. None of them is code."""

import json
import re
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.formats.small_files import parse_json_object, read_small_file
from shardmill_workers.formats.text import decode_text
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.locations import is_hub_name
from shardmill_workers.storage.scope import is_allowed

DEFINITION = "tokenizer.json"
TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
MODEL_CONFIGS = ("config.json", "generation_config.json")

_USUAL = (DEFINITION, *TOKENIZER_CONFIGS, *MODEL_CONFIGS, "added_tokens.json")
_VOCABULARIES: tuple[str, ...] = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json")
_VOCABULARIES += ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece*.model")
_NAMES_A_FILE = re.compile(r"_(files?|path|spm)$|^(vocab|merges|init_inputs)$")
_LARGEST_FILE = 256 * MIB

TokenizerFiles = dict[str, bytes]
"""By name; only those that exist."""


async def read_required(location: str) -> bytes:
    file = await storage.stat(location)
    if file is None:
        raise StorageError(f"{location} does not exist, or is not a file")
    return await read_small_file(file, _LARGEST_FILE)


async def fetch(tokenizer: str) -> tuple[TokenizerFiles, bool]:
    """Also return whether `AutoTokenizer` defines the ids, which it does not for a bare file."""
    if not is_hub_name(tokenizer) and await storage.stat(tokenizer):
        found = {DEFINITION: await read_required(tokenizer)}
        # Under another name, nothing says that the configs beside it are its own.
        for name in _USUAL[1:] if locations.name(tokenizer) == DEFINITION else ():
            location = locations.join(locations.parent(tokenizer), name)
            if is_allowed(location) and await storage.stat(location):
                found[name] = await read_required(location)
        return found, False
    found = await _from_folder(tokenizer, _USUAL)
    if DEFINITION not in found:
        if not (vocabularies := await _from_folder(tokenizer, _VOCABULARIES)):
            raise ShardmillError(
                f"{tokenizer} has no {DEFINITION}, no SentencePiece model and no vocabulary"
            )
        found |= vocabularies
    cleaned = {name: _cleaned(name, data, tokenizer) for name, data in found.items()}
    return cleaned, set(found) != {DEFINITION}


def _cleaned(name: str, data: bytes, tokenizer: str) -> bytes:
    """As transformers must have it: plain UTF-8, naming no file outside the folder."""
    if name.endswith(".model"):
        return data
    if name not in TOKENIZER_CONFIGS:
        return decode_text(data, f"{name} of {tokenizer}").encode()
    config = parse_json_object(data, f"{name} of {tokenizer}")
    kept = {key: value for key, value in config.items() if not _NAMES_A_FILE.search(key)}
    return json.dumps(kept).encode()


async def _from_folder(tokenizer: str, patterns: tuple[str, ...]) -> TokenizerFiles:
    if is_hub_name(tokenizer):
        from shardmill_workers.storage.hub_download import download  # which loads an HTTP client

        paths = (await download(tokenizer, patterns)).iterdir()
        return {path.name: path.read_bytes() for path in paths if _matches(path.name, patterns)}
    listing = await storage.list_folder(tokenizer)
    if not any(listing):
        raise StorageError(f"the tokenizer {tokenizer} does not exist")
    present = (*(file.location for file in listing.files), *listing.broken)
    return {
        name: await read_required(location)
        for location in present
        if _matches(name := locations.name(location), patterns)
    }


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
