"""The manifest that joins several pairs, which lie beside it, into one dataset."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.formats.indexed.layout import CODES, IndexLayout
from shardmill_workers.formats.indexed.pair import Pair
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, locations

MANIFEST_SUFFIX = ".manifest.json"
_FORMAT = VersionedJson("shardmill-dataset", version=1, most_bytes=64 * MIB)

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
FileName = Annotated[str, msgspec.Meta(pattern=r"^[^/\x00]+\Z")]


class ListedShard(msgspec.Struct, frozen=True):
    name: FileName
    """That of its two files, without `.bin` or `.idx`."""
    sequences: Count
    documents: Count
    tokens: Count


class _Manifest(msgspec.Struct):
    dtype: Literal["uint8", "int8", "int16", "int32", "int64", "uint16"]
    shards: Annotated[list[ListedShard], msgspec.Meta(min_length=1)]


def manifest_bytes(dtype: DTypeLike, shards: Sequence[ListedShard]) -> bytes:
    """The content of `PREFIX.manifest.json`, for shards in Megatron's dialect."""
    return _FORMAT.dump({"dtype": np.dtype(dtype).name, "shards": msgspec.to_builtins(shards)})


async def open_shards(manifest: FileInfo) -> list[Pair]:
    """Check every shard's sizes against one listing, so that many open as fast as few."""
    record = await _FORMAT.read_as(manifest, _Manifest)
    dtype = record.dtype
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
    for shard in record.shards:
        layout = IndexLayout(CODES["megatron"][dtype], shard.sequences, shard.documents + 1)
        data = find(f"{shard.name}.bin", shard.tokens * np.dtype(dtype).itemsize)
        pairs.append(Pair(data, find(f"{shard.name}.idx", layout.file_size), layout, dtype))
    return pairs


async def shard_files(manifest: str) -> list[str]:
    """The names of the files that a manifest lists; none if it is missing or damaged."""
    with suppress(DamagedFileError):
        if file := await storage.stat(manifest):
            shards = (await _FORMAT.read_as(file, _Manifest)).shards
            return [shard.name + suffix for shard in shards for suffix in (".bin", ".idx")]
    return []
