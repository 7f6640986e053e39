"""One pair, or the shards of a manifest, as a single run of sequences and of tokens."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import (
    DamagedFileError,
    ShardmillError,
    StorageError,
    UnsupportedError,
)
from shardmill_workers.formats.indexed.layout import Integers
from shardmill_workers.formats.indexed.manifest import MANIFEST_SUFFIX, open_shards
from shardmill_workers.formats.indexed.pair import Pair, open_pair, read_layout
from shardmill_workers.formats.indexed.provenance import (
    RECORD_SUFFIX,
    SHARD_NUMBER,
    Provenance,
    TokenizerRecord,
    read_provenance,
)
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.scope import is_allowed

SUFFIXES = (".bin", ".idx", MANIFEST_SUFFIX)

# Saved loader states and analyses hold fingerprints: these numbers can never change.
_SAMPLED_TOKENS = 64, 1 << 14  # places, and entries at each
_SAMPLED_SEQUENCES = 16, 1 << 12

_READS_AT_ONCE = 16
_MOST_SUGGESTIONS = 5


@dataclass(frozen=True)
class StoredDataset:
    location: str
    """The prefix, without any suffix."""
    pairs: tuple[Pair, ...]
    manifest: FileInfo | None = None
    provenance: Provenance | None = field(default=None, compare=False)

    @cached_property
    def first_tokens(self) -> list[int]:
        """Where each pair starts, then the total."""
        return [0, *accumulate(pair.tokens for pair in self.pairs)]

    @cached_property
    def first_sequences(self) -> list[int]:
        return [0, *accumulate(pair.sequences for pair in self.pairs)]

    @property
    def tokens(self) -> int:
        return self.first_tokens[-1]

    @property
    def sequences(self) -> int:
        return self.first_sequences[-1]

    @property
    def dtype(self) -> str:
        return self.pairs[0].dtype

    @property
    def files(self) -> list[FileInfo]:
        files = [file for pair in self.pairs for file in (pair.data, pair.index)]
        return [*files, self.manifest] if self.manifest else files

    def count_windows(self, seq_len: int) -> int:
        """Window `i` is the `seq_len` tokens from `i * seq_len`; its last label lies one beyond."""
        if self.tokens <= seq_len:
            raise ShardmillError(
                f"{self.location} is shorter than one window: it has {self.tokens:,} tokens, and "
                f"a seq_len of {seq_len:,} needs {seq_len + 1:,}, the last label included"
            )
        return (self.tokens - 1) // seq_len

    async def read_tokens(self, start: int, stop: int) -> Integers:
        parts = [
            await self.pairs[number].read_tokens(low, high)
            for number, low, high in _split(self.first_tokens, start, stop)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])

    async def read_starts(self, start: int, stop: int) -> Integers:
        """The token at which each of these sequences (one at least) starts, then the last's end."""
        parts = []
        for number, low, high in _split(self.first_sequences, start, stop):
            pair = self.pairs[number]
            if self.manifest and low == 0 and await read_layout(pair.index) != pair.layout:
                raise DamagedFileError(
                    f"{pair.index.location} is not the shard that {self.manifest.location} lists"
                )
            parts.append(await pair.read_starts(low, high) + self.first_tokens[number])
        return np.concatenate([*(part[:-1] for part in parts), parts[-1][-1:]])

    async def fingerprint(self) -> str:
        """Hash the counts, and evenly spread samples of the tokens and of the sequences' starts.

        Names, times, the dtype and the split into shards are no part of it.
        """
        digest = hashlib.sha256(np.array([self.tokens, self.sequences], "<i8").data)
        for read, ranges in (
            (self.read_tokens, _spread(self.tokens, *_SAMPLED_TOKENS)),
            (self.read_starts, _spread(self.sequences, *_SAMPLED_SEQUENCES)),
        ):
            reads = [(read, *part) for part in ranges]
            for values in await map_bounded(lambda r: r[0](*r[1:]), reads, _READS_AT_ONCE):
                digest.update(values.astype("<i8").data)
        return digest.hexdigest()[:32]


def _split(firsts: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each pair that holds a part of this range: its number, and the part's range in it."""
    while start < stop:
        number = bisect_right(firsts, start) - 1
        end = min(stop, firsts[number + 1])
        yield number, start - firsts[number], end - firsts[number]
        start = end


def _spread(total: int, places: int, length: int) -> list[tuple[int, int]]:
    if total <= places * length:
        return [(0, total)] if total else []
    starts = (place * (total - length) // (places - 1) for place in range(places))
    return [(start, start + length) for start in starts]


async def open_dataset(location: str) -> StoredDataset:
    """Open a dataset by its prefix, or by the name of its `.bin`, `.idx` or manifest."""
    dataset = await _open_files(location)
    files = [file for pair in dataset.pairs for file in (pair.data, pair.index)]
    for prefix in dict.fromkeys([dataset.location, SHARD_NUMBER.sub("", dataset.location)]):
        if (record := await read_provenance(prefix)) and record.describes(prefix, files):
            return replace(dataset, provenance=record)
    return dataset


async def is_dataset(location: str) -> bool:
    """Whether it is a dataset's prefix or one of its files, however damaged."""
    ending = next((end for end in (*SUFFIXES, RECORD_SUFFIX) if location.endswith(end)), "")
    prefix = location.removesuffix(ending)
    if prefix == locations.parent(prefix):
        return False
    # A .bin alone may be a model's weights.
    for name in (f"{prefix}.idx", prefix + MANIFEST_SUFFIX, prefix + RECORD_SUFFIX):
        if is_allowed(name) and await storage.stat(name):
            return True
    return False


def require_one_tokenizer(datasets: Sequence[StoredDataset]) -> TokenizerRecord | None:
    """Return it, if a record names it. A dataset without a record goes with any."""
    known = [
        (d, d.provenance.tokenizer) for d in datasets if d.provenance and d.provenance.tokenizer
    ]
    for dataset, tokenizer in known:
        if tokenizer.identity != known[0][1].identity:
            raise UnsupportedError(
                f"{known[0][0].location} was made with the tokenizer {known[0][1].name}, and "
                f"{dataset.location} with {tokenizer.name}, whose ids differ; "
                "make both with the same one"
            )
    return known[0][1] if known else None


async def _open_files(location: str) -> StoredDataset:
    if dataset := await _open_prefix(location):
        return dataset
    if location.endswith(RECORD_SUFFIX):
        return await _open_files(location.removesuffix(RECORD_SUFFIX))
    for suffix in SUFFIXES:
        if location.endswith(suffix) and (file := await storage.stat(location)):
            prefix = location.removesuffix(suffix)
            if suffix == MANIFEST_SUFFIX:
                return StoredDataset(prefix, tuple(await open_shards(file)), file)
            return StoredDataset(prefix, (await open_pair(prefix),))
    nearby = ", ".join((await _prefixes_near(location))[:_MOST_SUGGESTIONS])
    raise StorageError(
        f"there is no dataset at {location}: neither .bin and .idx nor {MANIFEST_SUFFIX} follow "
        f"that prefix; {f'did you mean {nearby}?' if nearby else 'shardmill preprocess makes one'}"
    )


async def _open_prefix(prefix: str) -> StoredDataset | None:
    if prefix == locations.parent(prefix):
        return None  # a suffix would name another bucket
    manifest = await storage.stat(prefix + MANIFEST_SUFFIX)
    has_pair = await storage.stat(f"{prefix}.idx") or await storage.stat(f"{prefix}.bin")
    if manifest and has_pair:
        raise ShardmillError(
            f"{prefix} names two datasets; say {prefix}.idx or {manifest.location}, or remove one"
        )
    if manifest:
        return StoredDataset(prefix, tuple(await open_shards(manifest)), manifest)
    return StoredDataset(prefix, (await open_pair(prefix),)) if has_pair else None


async def _prefixes_near(location: str) -> list[str]:
    """People give the folder, or the prefix that `preprocess` took, which lacks the key."""
    files: list[FileInfo] = []
    with suppress(StorageError):
        for folder in (location, locations.parent(location)):
            files += (await storage.list_folder(folder)).files
    for suffix in (MANIFEST_SUFFIX, ".idx"):
        names = [file.location for file in files if file.location.endswith(suffix)]
        if found := [name.removesuffix(suffix) for name in names if name.startswith(location)]:
            return found
    return []
