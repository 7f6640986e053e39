"""Indexed datasets: `.bin` and `.idx` pairs, alone or joined by a manifest."""

from shardmill_workers.formats.indexed.dataset import (
    SUFFIXES,
    StoredDataset,
    is_dataset,
    open_dataset,
    require_one_tokenizer,
)
from shardmill_workers.formats.indexed.layout import Dialect, IndexLayout, Integers
from shardmill_workers.formats.indexed.manifest import MANIFEST_SUFFIX, ListedShard, manifest_bytes
from shardmill_workers.formats.indexed.pair import Pair, open_pair
from shardmill_workers.formats.indexed.writer import IndexWriter, PairWriter, as_bytes

__all__ = [
    "MANIFEST_SUFFIX",
    "SUFFIXES",
    "Dialect",
    "IndexLayout",
    "IndexWriter",
    "Integers",
    "ListedShard",
    "Pair",
    "PairWriter",
    "StoredDataset",
    "as_bytes",
    "is_dataset",
    "manifest_bytes",
    "open_dataset",
    "open_pair",
    "require_one_tokenizer",
]
