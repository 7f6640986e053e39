"""The manifest that joins several pairs, which lie beside it, into one dataset."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import DTypeLike

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.formats.indexed.layout import CODES, IndexLayout
from shardmill_workers.formats.indexed.pair import Pair
from shardmill_workers.formats.indexed.records import RecordFormat, is_count
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, locations

MANIFEST_SUFFIX = ".manifest.json"
_FORMAT = RecordFormat("shardmill-dataset", version=1, most_bytes=64 * MIB)


@dataclass(frozen=True)
class Shard:
    name: str
    """That of its two files, without `.bin` or `.idx`."""
    sequences: int
    documents: int
    tokens: int


def manifest_bytes(dtype: DTypeLike, shards: Sequence[Shard]) -> bytes:
    """The content of `PREFIX.manifest.json`, for shards in Megatron's dialect."""
    return _FORMAT.dump({"dtype": np.dtype(dtype).name, "shards": list(map(asdict, shards))})


async def open_shards(manifest: FileInfo) -> list[Pair]:
    """Check every shard's sizes against one listing, so that many open as fast as few."""
    record = await _FORMAT.read(manifest)
    dtype, entries = record.get("dtype"), record.get("shards")
    if not isinstance(dtype, str) or dtype not in CODES["megatron"]:
        raise DamagedFileError(f"{manifest.location} is damaged: its dtype is {dtype!r:.40}")
    if not isinstance(entries, list) or not entries:
        raise DamagedFileError(f"{manifest.location} lists no shards")
    folder = locations.parent(manifest.location)
    files = {file.location: file for file in (await storage.list_folder(folder)).files}

    def find(name: str, size: int) -> FileInfo:
        location = locations.join(folder, name)
        if location not in files:
            raise StorageError(f"{location} does not exist, but {manifest.location} lists it")
        if (found := files[location].size) != size:
            raise DamagedFileError(
                f"{location} has {found:,} bytes, but {manifest.location} says {size:,}: "
                f"it was {'cut short or ' if found < size else ''}replaced; copy it again"
            )
        return files[location]

    pairs = []
    for number, entry in enumerate(entries):
        shard = _parse_shard(entry, f"shard {number} of {manifest.location}")
        layout = IndexLayout(CODES["megatron"][dtype], shard.sequences, shard.documents + 1)
        data = find(f"{shard.name}.bin", shard.tokens * np.dtype(dtype).itemsize)
        pairs.append(Pair(data, find(f"{shard.name}.idx", layout.file_size), layout, dtype))
    return pairs


async def shard_files(manifest: str) -> list[str]:
    """The names of the files that a manifest lists; none if it is missing or damaged."""
    with suppress(DamagedFileError, LookupError, TypeError):
        if file := await storage.stat(manifest):
            shards = [
                _parse_shard(entry, manifest) for entry in (await _FORMAT.read(file))["shards"]
            ]
            return [shard.name + suffix for shard in shards for suffix in (".bin", ".idx")]
    return []


def _parse_shard(entry: object, where: str) -> Shard:
    fields = entry if isinstance(entry, dict) else {}
    name = fields.get("name")
    if not isinstance(name, str) or "/" in name or not locations.is_safe_relative(name):
        raise DamagedFileError(f"{where} needs a name, that of files beside the manifest")
    counts = [fields.get(key, -1) for key in ("sequences", "documents", "tokens")]
    if not all(map(is_count, counts)):
        raise DamagedFileError(f"{where} needs whole numbers of sequences, documents and tokens")
    return Shard(name, *counts)
