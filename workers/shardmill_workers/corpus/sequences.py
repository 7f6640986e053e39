"""Tokenized documents in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmill_workers.formats.indexed import Integers, as_bytes

_MOVED_AT_ONCE = 1 << 14


class Sequences(NamedTuple):
    ids: Integers
    sizes: Integers
    """For each sequence."""
    positions: Integers
    """For each sequence, the place of its document in the output. A document's are neighbours."""

    @classmethod
    def joined(cls, parts: Sequence["Sequences"], dtype: str) -> "Sequences":
        nothing = cls(np.empty(0, dtype), np.empty(0, np.int32), np.empty(0, np.int64))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def document_sizes(self) -> Integers:
        """How many sequences each document has."""
        return np.diff(np.flatnonzero(np.diff(self.positions, prepend=-1, append=-1)))

    def token_starts(self) -> Integers:
        """Where each sequence starts, then the total."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def with_empty_documents(self, positions: Integers) -> "Sequences":
        """Add an empty sequence for each of these documents that it lacks, keeping their order."""
        lacking = np.flatnonzero(~np.isin(positions, self.positions))
        order = np.argsort(positions)
        ranks = order[np.searchsorted(positions, self.positions, sorter=order)]
        places = np.searchsorted(ranks, lacking)
        sizes = np.insert(self.sizes, places, 0)
        return Sequences(self.ids, sizes, np.insert(self.positions, places, positions[lacking]))

    def chosen(self, positions: Integers) -> "Sequences":
        kept = np.isin(self.positions, positions)
        return Sequences(
            self.ids[np.repeat(kept, self.sizes)], self.sizes[kept], self.positions[kept]
        )

    def in_order(self) -> "Sequences":
        order = np.argsort(self.positions, kind="stable")
        bounds = self.token_starts() * self.ids.itemsize
        ids = np.empty_like(self.ids)
        source, target, done = as_bytes(self.ids), as_bytes(ids), 0
        for at in range(0, len(order), _MOVED_AT_ONCE):
            some = order[at : at + _MOVED_AT_ONCE]
            for start, stop in zip(bounds[some].tolist(), bounds[some + 1].tolist(), strict=True):
                target[done : done + stop - start] = source[start:stop]
                done += stop - start
        return Sequences(ids, self.sizes[order], self.positions[order])
