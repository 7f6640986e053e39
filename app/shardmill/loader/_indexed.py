"""A dataset's documents, one at a time."""

import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from shardmill._blocking import run_blocking
from shardmill.loader._cache import BlockCache
from shardmill.loader._documents import DocumentStarts
from shardmill.loader._open_files import OpenFiles
from shardmill.loader._sources import Location
from shardmill.loader._stream import TokenStream
from shardmill_workers.formats.indexed import Integers, open_dataset
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations

_CACHE_BYTES = 64 * MIB


class IndexedDataset:
    """`IndexedDataset(prefix)[i]` is the ids of document `i`, as a numpy array of its own.

    `prefix` names a `.bin` and `.idx` pair or a sharded dataset, by a path or a URL.
    """

    def __init__(self, prefix: Location) -> None:
        self._prefix = locations.normalize(os.fspath(prefix), "prefix")
        dataset, files = (
            run_blocking(open_dataset(self._prefix)),
            OpenFiles(BlockCache(None, _CACHE_BYTES)),
        )
        weakref.finalize(self, files.close)
        self.dtype, self.tokens = np.dtype(dataset.dtype), dataset.tokens
        self._documents = sum(pair.texts for pair in dataset.pairs)
        self._starts = DocumentStarts([pair for pair in dataset.pairs if pair.texts], files)
        self._stream = TokenStream([dataset], files, documents=False)

    def __len__(self) -> int:
        return self._documents

    def __getitem__(self, index: SupportsIndex) -> Integers:
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"{self._prefix} has {len(self):,} documents, and none at {number:,}")
        start, stop = self._starts.span(number % len(self))
        if start == stop:
            return np.empty(0, self.dtype)
        row: Integers = self._stream.read(np.array([start]), stop - start)[0]
        return row

    def __iter__(self) -> Iterator[Integers]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._prefix,)
