"""The tokens of all sources as one stream, and where documents start in it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader._files import Files, first_at_least
from shardmill.loader._shuffle import Numbers
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.indexed import IndexedDataset, Integers


class TokenStream:
    def __init__(self, datasets: Sequence[IndexedDataset], files: Files, documents: bool) -> None:
        self._files = files
        self._pairs = pairs = [pair for d in datasets for pair in d.pairs if pair.tokens]
        self.dataset_starts = np.cumsum([0, *(dataset.tokens for dataset in datasets)])
        self._edges = np.cumsum([0, *(pair.tokens for pair in pairs)])
        # The indexes come first, which gives them the first claim on the cache.
        self._indexes = files.add([pair.index for pair in pairs] if documents else [])
        self._data = files.add([pair.data for pair in pairs])
        self._dtypes = sorted({pair.dtype for pair in pairs})
        self.dtype = self._dtypes[0] if len(self._dtypes) == 1 else "int64"
        self._dtype_numbers = np.array([self._dtypes.index(pair.dtype) for pair in pairs])
        self._widths = np.array([pair.width for pair in pairs])
        self._sequences = np.array([pair.sequences for pair in pairs])
        self._documents = np.array([pair.documents for pair in pairs])
        self._offsets_at = np.array([pair.layout.offset_at(0) for pair in pairs])
        self._boundaries_at = np.array([pair.layout.boundary_at(0) for pair in pairs])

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

    def segment_starts(self, starts: Numbers, length: int) -> Numbers:
        """Where a row or a document starts, among the tokens of these rows laid end to end."""
        parts = [
            (row * length - start, *part)
            for row, start in enumerate(starts.tolist())
            for part in self._split(start, start + length)
        ]
        shifts, pairs, lows, highs = np.array(parts).T
        both = np.tile(pairs, 2)
        # An index that marks no documents has one for each sequence.
        counts = np.where(self._documents[both], self._documents[both], self._sequences[both])
        first, stop = first_at_least(
            lambda chosen, documents: self._document_starts(both[chosen], documents),
            np.concatenate([lows, highs]),
            counts,
        ).reshape(2, -1)
        self._require(stop >= first, pairs)
        owners = np.repeat(np.arange(len(parts)), stop - first)
        documents = first[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        found = self._document_starts(pairs[owners], documents)
        self._require((lows[owners] <= found) & (found < highs[owners]), pairs[owners])
        return np.union1d(lows + shifts, found + shifts[owners])

    def _document_starts(self, pairs: Numbers, documents: Numbers) -> Numbers:
        sequences, marked = documents.copy(), self._documents[pairs] > 0
        at = (self._boundaries_at[pairs] + 8 * documents)[marked]
        sequences[marked] = self._files.read_numbers(self._indexes[pairs[marked]], at, "<i8")
        counts = self._sequences[pairs]
        self._require((sequences >= 0) & (sequences <= counts), pairs)
        at = self._offsets_at[pairs] + 8 * np.minimum(sequences, counts - 1)
        offsets = self._files.read_numbers(self._indexes[pairs], at, "<i8")
        starts, ends = self._edges[pairs] + offsets // self._widths[pairs], self._edges[pairs + 1]
        self._require((offsets >= 0) & (starts <= ends), pairs)
        return np.where(sequences < counts, starts, ends)

    def _require(self, sound: NDArray[np.bool_], pairs: Numbers) -> None:
        if not sound.all():
            index = self._pairs[pairs[sound.argmin()]].index
            raise DamagedFileError(
                f"{index.location} is damaged: its documents do not follow each other; "
                "copy it again"
            )
