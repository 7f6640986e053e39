"""Indexed datasets: `.bin` and `.idx` pairs, alone or joined by a manifest."""

from shardmill_workers.formats.indexed.dataset import IndexedDataset, open_dataset
from shardmill_workers.formats.indexed.layout import Dialect, IndexLayout, Integers
from shardmill_workers.formats.indexed.manifest import MANIFEST_SUFFIX, Shard, manifest_bytes
from shardmill_workers.formats.indexed.pair import Pair, open_pair
from shardmill_workers.formats.indexed.writer import IndexWriter, PairWriter, as_bytes

__all__ = [
    "MANIFEST_SUFFIX",
    "Dialect",
    "IndexLayout",
    "IndexWriter",
    "IndexedDataset",
    "Integers",
    "Pair",
    "PairWriter",
    "Shard",
    "as_bytes",
    "manifest_bytes",
    "open_dataset",
    "open_pair",
]
