"""The tokens of all sources as one stream, and where documents start in it."""

from collections.abc import Iterator, Sequence

import numpy as np

from shardmill.loader._documents import DocumentStarts
from shardmill.loader._open_files import OpenFiles
from shardmill.loader._shuffle import Numbers
from shardmill_workers.formats.indexed import Integers, StoredDataset


class TokenStream:
    def __init__(
        self, datasets: Sequence[StoredDataset], files: OpenFiles, documents: bool
    ) -> None:
        self._files = files
        self._pairs = pairs = [pair for d in datasets for pair in d.pairs if pair.tokens]
        self.dataset_starts = np.cumsum([0, *(dataset.tokens for dataset in datasets)])
        self._edges = np.cumsum([0, *(pair.tokens for pair in pairs)])
        # The indexes come first, which gives them the first claim on the cache.
        self.documents = DocumentStarts(pairs, files) if documents else None
        self._data = files.add([pair.data for pair in pairs])
        self._dtypes = sorted({pair.dtype for pair in pairs})
        self.dtype = self._dtypes[0] if len(self._dtypes) == 1 else "int64"
        self._dtype_numbers = np.array([self._dtypes.index(pair.dtype) for pair in pairs])

    def read(self, starts: Numbers, length: int) -> Integers:
        """A row of `length` tokens from each start, as narrow as the files hold them."""
        pairs = self._edges.searchsorted(starts, "right") - 1
        whole = starts + length <= self._edges[pairs + 1]
        if len(self._dtypes) == 1 and whole.all():
            return self._read_in(pairs, starts, length, self.dtype)
        rows: Integers = np.empty((len(starts), length), self.dtype)
        for number, name in enumerate(self._dtypes):
            chosen = whole & (self._dtype_numbers[pairs] == number)
            rows[chosen] = self._read_in(pairs[chosen], starts[chosen], length, name)
        for row in np.flatnonzero(~whole):
            start = int(starts[row])
            for pair, low, high in self._split(start, start + length):
                rows[row, low - start : high - start] = self._read_in(
                    np.array([pair]), np.array([low]), high - low, self._pairs[pair].dtype
                )
        return rows

    def _read_in(self, pairs: Numbers, starts: Numbers, length: int, dtype: str) -> Integers:
        width = np.dtype(dtype).itemsize
        offsets = (starts - self._edges[pairs]) * width
        return self._files.read(self._data[pairs], offsets, length * width).view(dtype)

    def _split(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        pair = int(self._edges.searchsorted(start, "right")) - 1
        while start < stop:
            end = min(stop, int(self._edges[pair + 1]))
            yield pair, start, end
            pair, start = pair + 1, end
