"""Reads one rank's samples from a position on, several micro-batches at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from shardmill.loader._open_files import OpenFiles
from shardmill.loader._order import Order
from shardmill.loader._share import Share
from shardmill.loader._shuffle import Numbers
from shardmill.loader._stream import TokenStream
from shardmill_workers.formats.indexed import Integers

# Large enough to spread the fixed cost of numpy's calls, small enough for the processor's cache.
_LOAD_TOKENS = 1 << 19
_LOAD_ROWS = 1 << 12
_ORDERED_ROWS = 1 << 13
_SEARCHED_ROWS = 1 << 10
_NO_SEGMENTS = np.empty(0, np.int64)


class Load(NamedTuple):
    """Whole micro-batches."""

    tokens: Integers
    """A row for each sample: its window, and one more token."""
    segment_starts: Numbers


@dataclass(frozen=True)
class Feed:
    """Plain data, which a worker gets as a pickle."""

    files: OpenFiles
    stream: TokenStream
    order: Order
    share: Share
    seq_len: int
    position: int
    """That of a step's first sample."""
    offsets: Numbers
    skipped_rows: int
    """How many of this rank's samples of that step are not wanted."""

    @property
    def load_rows(self) -> int:
        micro = self.share.micro_batch
        return micro * max(1, min(_LOAD_TOKENS // self.seq_len, _LOAD_ROWS) // micro)

    def loads(self, worker: int = 0, workers: int = 1) -> Iterator[Load]:
        """Without end: the load with the number `worker`, and every `workers`th after it."""
        rows = self.load_rows
        together = max(1, _ORDERED_ROWS // rows)
        for first in count(0, together):
            numbers = worker + workers * np.arange(first, first + together)
            ours = self.skipped_rows + (numbers[:, None] * rows + np.arange(rows)).reshape(-1)
            positions = self.position + self.share.positions(ours)
            sources, places = self.order.locate(positions, self.offsets)
            step = rows * max(1, _SEARCHED_ROWS // rows) if self.stream.documents else rows
            for at in range(0, len(ours), step):
                yield from self._read(sources[at : at + step], places[at : at + step], rows)

    def _read(self, sources: Numbers, places: Numbers, rows: int) -> Iterator[Load]:
        windows, size = self.order.windows(sources, places), rows * self.seq_len
        starts = self.stream.dataset_starts[sources] + windows * self.seq_len
        segments = _NO_SEGMENTS
        if self.stream.documents:
            segments = self.stream.documents.segment_starts(starts, self.seq_len)
        for number, own in enumerate(starts.reshape(-1, rows)):
            low, high = segments.searchsorted([number * size, (number + 1) * size])
            yield Load(self.stream.read(own, self.seq_len + 1), segments[low:high] - number * size)
