"""Writes `.bin` and `.idx` files as streams."""

from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardmill_workers import storage
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.indexed.layout import (
    CODES,
    LONGEST_SEQUENCE,
    Dialect,
    IndexLayout,
    Integers,
)

_BLOCK_ENTRIES = 1 << 19


def as_bytes(array: NDArray[Any], dtype: DTypeLike | None = None) -> memoryview:
    """What a storage writer takes. Copies only to cast, or to close gaps."""
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def _blocks(array: Integers) -> Iterator[Integers]:
    return (array[at : at + _BLOCK_ENTRIES] for at in range(0, len(array), _BLOCK_ENTRIES))


class IndexWriter:
    """Writes an `.idx` of any size in constant memory, given its counts beforehand.

    Inside `async with`, give all the sizes to `write_sizes`, all of them again to
    `write_offsets`, then all the boundaries to `write_boundaries`, in as many calls as suit.
    """

    def __init__(
        self, location: str, dtype: DTypeLike, dialect: Dialect, sequences: int, documents: int
    ) -> None:
        self._location = location
        self._width = np.dtype(dtype).itemsize
        self._layout = IndexLayout(CODES[dialect][np.dtype(dtype).name], sequences, documents + 1)
        self._position = self._next_offset = 0

    async def __aenter__(self) -> Self:
        self._file = storage.create(self._location, self._layout.file_size)
        return self

    async def write_sizes(self, sizes: Integers) -> None:
        for block in _blocks(sizes):
            if block.max() > LONGEST_SEQUENCE:
                raise UnsupportedError(
                    f"{self._location} cannot describe a sequence of {block.max():,} entries: "
                    f"the format's limit is {LONGEST_SEQUENCE:,}"
                )
            await self._write(as_bytes(block, "<i4"), 0, self._layout.offset_at(0))

    async def write_offsets(self, sizes: Integers) -> None:
        layout = self._layout
        for block in _blocks(sizes):
            offsets = np.empty(len(block) + 1, np.int64)
            offsets[0] = self._next_offset
            np.multiply(block, self._width, out=offsets[1:], dtype=np.int64, casting="unsafe")
            np.cumsum(offsets, out=offsets)
            self._next_offset = int(offsets[-1])
            await self._write(as_bytes(offsets[:-1]), layout.offset_at(0), layout.boundary_at(0))

    async def write_boundaries(self, boundaries: Integers) -> None:
        """Sequence numbers: 0, then the one after each document's last."""
        layout = self._layout
        for block in _blocks(boundaries):
            await self._write(as_bytes(block, "<i8"), layout.boundary_at(0), layout.file_size)

    async def _write(self, data: memoryview, section_start: int, section_stop: int) -> None:
        buffers = [data] if self._position else [memoryview(self._layout.header()), data]
        stop = self._position + sum(map(len, buffers))
        if stop - len(data) < section_start or stop > section_stop:
            raise ValueError(f"{self._location}: the entries do not fit the declared counts")
        await self._file.write(*buffers)
        self._position = stop

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if kind is None and self._position != self._layout.file_size:
            await self._file.abort()
            raise ValueError(f"{self._location}: fewer entries were written than declared")
        await self._file.__aexit__(kind, error, trace)


class PairWriter:
    """Streams a `.bin`, and writes its `.idx` on leaving `async with`.

    Until then it keeps the arrays of sizes that it was given, uncopied. Without any call of
    `add_documents`, all the sequences form one document.
    """

    def __init__(
        self, data: str, index: str, dtype: DTypeLike, dialect: Dialect, tokens: int | None = None
    ) -> None:
        self.sequences = self.documents = self.tokens = 0
        self._index, self._dtype, self._dialect = index, np.dtype(dtype), dialect
        self._data = storage.create(data, None if tokens is None else tokens * self._dtype.itemsize)
        self._sizes: list[Integers] = []
        self._document_sizes: list[Integers] = []

    async def __aenter__(self) -> Self:
        return self

    async def write_tokens(self, tokens: Integers) -> None:
        """The caller knows that they fit the dtype, and does not change them afterwards."""
        self.tokens += tokens.size
        if tokens.size:
            await self._data.write(as_bytes(tokens, self._dtype))

    def add_sequences(self, sizes: Integers) -> None:
        self._sizes.append(sizes)
        self.sequences += len(sizes)

    def add_documents(self, sequence_counts: Integers) -> None:
        self._document_sizes.append(sequence_counts)
        self.documents += len(sequence_counts)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        await self._data.__aexit__(kind, error, trace)
        if kind is None:
            await self._write_index()

    async def _write_index(self) -> None:
        if not self._document_sizes:
            self.add_documents(np.array([self.sequences]))
        if (_total(self._sizes), _total(self._document_sizes)) != (self.tokens, self.sequences):
            raise ValueError(f"{self._index}: the sizes do not add up to what was written")
        counts = self.sequences, self.documents
        async with IndexWriter(self._index, self._dtype, self._dialect, *counts) as index:
            for write in (index.write_sizes, index.write_offsets):
                for sizes in self._sizes:
                    await write(sizes)
            boundaries = np.zeros(1, np.int64)
            await index.write_boundaries(boundaries)
            for block in (block for sizes in self._document_sizes for block in _blocks(sizes)):
                boundaries = boundaries[-1] + np.cumsum(block, dtype=np.int64)
                await index.write_boundaries(boundaries)


def _total(arrays: list[Integers]) -> int:
    return sum(int(array.sum(dtype=np.int64)) for array in arrays)
