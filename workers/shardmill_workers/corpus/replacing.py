"""Which files an output replaces: those of an earlier one of its kind, and never a merge's part."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, ShardmillError, StorageError
from shardmill_workers.formats.indexed import MANIFEST_SUFFIX, SUFFIXES, StoredDataset, open_dataset
from shardmill_workers.formats.indexed.manifest import shard_files
from shardmill_workers.formats.indexed.provenance import (
    RECORD_SUFFIX,
    SHARD_NUMBER,
    Provenance,
    read_provenance,
)
from shardmill_workers.storage import locations

_COMPARED_TOKENS = 1 << 14


async def _record_of(prefix: str) -> Provenance | None:
    with suppress(DamagedFileError):
        return await read_provenance(prefix)
    return None


async def earlier_files(prefix: str, job: str) -> list[str]:
    """The names in the output's folder. Outputs of older releases have no record."""
    name, record = locations.name(prefix), await _record_of(prefix)
    if record and record.job != job and await _is_there(prefix):
        raise ShardmillError(
            f"{prefix} was written by {record.job}, and {job} replaces only its own outputs; "
            "is the output prefix missing? If not, remove that dataset first"
        )
    whole = SHARD_NUMBER.sub("", prefix)
    if whole != prefix and f"{name}.idx" in await shard_files(whole + MANIFEST_SUFFIX):
        raise ShardmillError(f"{prefix} is a shard of {whole}; is the output prefix missing?")
    files = [name + suffix for suffix in (*SUFFIXES, RECORD_SUFFIX)]
    files += await shard_files(prefix + MANIFEST_SUFFIX)
    files += [name + ending for ending in record.files] if record else []
    # Left behind, they would overlap with a training set that was divided another way.
    for held in record.holdouts if record else ():
        beside = locations.join(locations.parent(prefix), held)
        if (own := await _record_of(beside)) and own.options.get("held_out_of") == name:
            files += [held + ending for ending in (*own.files, RECORD_SUFFIX)]
    return files


async def _is_there(prefix: str) -> bool:
    return any([await storage.stat(prefix + end) for end in SUFFIXES])


async def refuse_last_part(prefix: str, has_suffix: bool, parts: Sequence[StoredDataset]) -> None:
    """`merge parts/*.idx --overwrite`, with the prefix forgotten, would replace the last part.

    It is taken for a part if it is named like one of its kind, unless it was made from one of
    the parts or begins with one.
    """
    record = await _record_of(prefix)
    if not await _is_there(prefix):
        return
    if record and not {part.location for part in parts}.isdisjoint(record.sources):
        return
    peers = [part for part in parts if not record or _may_be_peer(prefix, part)]
    if has_suffix or any(_are_alike(prefix, part.location) for part in peers):
        with suppress(DamagedFileError, StorageError):
            earlier = await open_dataset(prefix)
            for part in parts:
                if await _begins_with(earlier, part, may_equal=len(parts) == 1):
                    return
        raise ShardmillError(
            f"{prefix} looks like one more part, not an earlier merge of these: is the output "
            "prefix missing? If not, remove that dataset first"
        )


def _may_be_peer(merged: str, part: StoredDataset) -> bool:
    """Of a recorded merge: another merge, or a dataset whose name differs only in a number."""
    is_merge = part.provenance is not None and part.provenance.job == "merge"
    return is_merge or _unnumbered(merged) == _unnumbered(part.location)


def _unnumbered(name: str) -> str:
    return re.sub("[0-9]+", "", name)


def _are_alike(first: str, second: str) -> bool:
    """Whether one glob is likely to have given both."""
    pairs = zip(_unnumbered(first).split("/"), _unnumbered(second).split("/"), strict=False)
    return first.count("/") == second.count("/") and sum(a != b for a, b in pairs) <= 1


async def _begins_with(whole: StoredDataset, part: StoredDataset, *, may_equal: bool) -> bool:
    if not part.tokens or whole.sequences < part.sequences + (not may_equal):
        return False
    last = part.sequences - 1, part.sequences
    if not np.array_equal(await whole.read_starts(*last), await part.read_starts(*last)):
        return False
    for start in (0, max(part.tokens - _COMPARED_TOKENS, 0)):
        span = start, min(start + _COMPARED_TOKENS, part.tokens)
        if not np.array_equal(await whole.read_tokens(*span), await part.read_tokens(*span)):
            return False
    return True
