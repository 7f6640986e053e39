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
    """The names in the output's folder. An output may have no record."""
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
    """`merge parts/*.idx --overwrite`, with the prefix forgotten, would replace the last part."""
    if not await _is_there(prefix):
        return
    if has_suffix:  # a shell's glob always gives one
        raise ShardmillError(
            f"{prefix} is named by one of its files, as a source is: is the output prefix "
            "missing? If not, give the prefix without a suffix"
        )
    if await _is_like_a_part(prefix, parts):
        raise ShardmillError(
            f"{prefix} looks like one more part, not an earlier merge of these: is the output "
            "prefix missing? If not, remove that dataset first"
        )


async def _is_like_a_part(prefix: str, parts: Sequence[StoredDataset]) -> bool:
    """It is if it is named like one of its kind, and was not made from one of the parts."""
    peers = list(parts)
    if record := await _record_of(prefix):
        if any(part.location in record.sources for part in parts):
            return False
        is_stranger = not await _was_made_of_such(prefix, record, parts)
        peers = [part for part in parts if _may_be_peer(prefix, part, is_stranger)]
    if not any(_are_alike(prefix, part.location) for part in peers):
        return False
    with suppress(DamagedFileError, StorageError):
        earlier, may_equal = await open_dataset(prefix), len(parts) == 1
        return not any([await _begins_with(earlier, part, may_equal=may_equal) for part in parts])
    return True


async def _was_made_of_such(
    merged: str, record: Provenance, parts: Sequence[StoredDataset]
) -> bool:
    """Of datasets that are numbered like the parts, or that all still lie beside it."""
    if {_unnumbered(part.location) for part in parts} & set(map(_unnumbered, record.sources)):
        return True
    return all(
        [_are_beside(merged, source) and await _is_there(source) for source in record.sources]
    )


def _may_be_peer(merged: str, part: StoredDataset, is_stranger: bool) -> bool:
    """Of a recorded merge: another merge, or a dataset whose name differs only in a number.

    If it was made of other kinds of datasets than the parts, so is any in its folder.
    """
    is_merge = part.provenance is not None and part.provenance.job == "merge"
    is_numbered_alike = _unnumbered(merged) == _unnumbered(part.location)
    return is_merge or is_numbered_alike or (is_stranger and _are_beside(merged, part.location))


def _are_beside(first: str, second: str) -> bool:
    return locations.parent(first) == locations.parent(second)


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
