"""A dataset's samples, read in blocks: its sequences, or windows of its stream of tokens."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill_workers import storage
from shardmill_workers.analysis.metrics import Arrays
from shardmill_workers.concurrency import read_ahead
from shardmill_workers.formats.indexed import Integers, StoredDataset

_READ_TOKENS = 1 << 21
_INDEX_ENTRIES = 1 << 19
_TASK_TOKENS = 1 << 24
TASK_SAMPLES = 1 << 20
# Every task leaves a table of frequencies in the scratch folder.
_MOST_TASKS_BY_TOKENS = 1024


@dataclass(frozen=True)
class Block:
    """Neighbouring samples, or one piece of a very long sample."""

    first: int
    edges: Integers
    """Where each sample starts in `tokens`, then where the last ends."""
    tokens: Integers
    finished: int
    """How many samples end here."""

    @property
    def stop(self) -> int:
        return self.first + len(self.edges) - 1

    def pieces(self, tokens: int) -> Iterator["Block"]:
        for first, edges, finished in cut(self.edges, tokens, whole_samples=False):
            part = self.tokens[edges[0] : edges[-1]]
            yield Block(self.first + first, edges - edges[0], part, finished)

    def batches(self, size: int, arrays: Arrays) -> Iterator[tuple[Integers, Any]]:
        """The ids and the int64 matrix of samples of one length: nothing is ever padded."""
        lengths = np.diff(self.edges)
        order = np.argsort(lengths, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
            rows = np.lib.stride_tricks.sliding_window_view(self.tokens, int(lengths[group[0]]))
            for start in range(0, len(group), size):
                members = group[start : start + size]
                batch: Any = rows[self.edges[members]].astype(np.int64)
                if arrays == "torch":
                    import torch

                    batch = torch.from_numpy(batch)
                yield self.first + members, batch


def cut(starts: Integers, tokens: int, whole_samples: bool) -> Iterator[tuple[int, Integers, int]]:
    """Group samples into runs of up to `tokens`: each one's first sample, edges and ends.

    A longer sample is cut at multiples of `tokens` from its own start, so that the rounding of
    a sum over it does not depend on its neighbours.
    """
    first, count = 0, len(starts) - 1
    while first < count:
        stop = int(starts.searchsorted(starts[first] + tokens, "right")) - 1
        if stop > first or whole_samples:
            stop = max(stop, first + 1)
            yield first, starts[first : stop + 1], stop - first
        else:
            stop, end = first + 1, int(starts[first + 1])
            for at in range(starts[first], end, tokens):
                yield first, np.array([at, min(at + tokens, end)]), int(at + tokens >= end)
        first = stop


class Samples(ABC):
    """Plain data that says how a worker gets at the samples."""

    count: int

    @abstractmethod
    def task_count(self) -> int:
        """Depends on the data alone, so that results never depend on the workers."""

    @abstractmethod
    def blocks(
        self, start: int, stop: int, *, lengths: bool, tokens: bool, whole_samples: bool
    ) -> AsyncGenerator[Block, None]:
        """The flags say what the metrics need: edges, `Block.tokens`, and no pieces."""


@dataclass(frozen=True)
class IndexedSamples(Samples):
    count: int
    dataset: StoredDataset
    seq_len: int | None

    def task_count(self) -> int:
        by_tokens = min(-(-self.dataset.tokens // _TASK_TOKENS), _MOST_TASKS_BY_TOKENS)
        return min(max(by_tokens, -(-self.count // TASK_SAMPLES)), self.count)

    async def blocks(
        self, start: int, stop: int, *, lengths: bool, tokens: bool, whole_samples: bool
    ) -> AsyncGenerator[Block, None]:
        starts = await self._read_starts(start, stop)
        if not tokens:
            yield Block(start, starts - starts[0], np.empty(0, np.int64), stop - start)
            return

        async def fetch(run: tuple[int, Integers, int]) -> Block:
            first, edges, finished = run
            read = await self.dataset.read_tokens(int(edges[0]), int(edges[-1]))
            return Block(start + first, edges - edges[0], read, finished)

        runs = cut(starts, _READ_TOKENS, whole_samples)
        depth = storage.traits(self.dataset.location).windows_ahead
        async with aclosing(read_ahead(fetch, runs, depth)) as blocks:
            async for block in blocks:
                yield block

    async def _read_starts(self, start: int, stop: int) -> Integers:
        if self.seq_len is None:
            return await self.dataset.read_starts(start, stop)
        # Windows need no index, but a wrong one puts the .bin in doubt: check this share of it.
        low, high = (end * self.dataset.sequences // self.count for end in (start, stop))
        for first in range(low, high, _INDEX_ENTRIES):
            await self.dataset.read_starts(first, min(first + _INDEX_ENTRIES, high))
        return np.arange(start, stop + 1, dtype=np.int64) * self.seq_len
