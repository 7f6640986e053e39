"""Interleaves streams by weight. Saved states rely on this arithmetic, so it can never change."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.loader._shuffle import Numbers


class Mixture:
    """A binary tree whose every node deals positions to its two halves as evenly as can be.

    Each level puts a stream's count off by at most a half, at any position; and after
    `sum(weights)` positions each stream has had exactly its weight.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._streams = len(weights)
        self._depth = (len(weights) - 1).bit_length()
        leaves = 1 << self._depth
        # Node 1 is the root, and the children of node n are 2n and 2n + 1.
        totals = [*[0] * leaves, *weights, *[0] * (leaves - len(weights))]
        for node in range(leaves - 1, 0, -1):
            totals[node] = totals[2 * node] + totals[2 * node + 1]
        # Python's integers, where the product of two would not fit 64 bits.
        self._totals = np.array(totals, np.int64 if totals[1] < 1 << 31 else object)

    def locate(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """Each position's stream, and how many earlier positions that stream has had."""
        nodes = np.ones(len(positions), np.int64)
        for _ in range(self._depth):
            dealt = self._dealt_left(nodes, positions)
            goes_right = self._dealt_left(nodes, positions + 1) == dealt
            nodes, positions = (
                2 * nodes + goes_right,
                np.where(goes_right, positions - dealt, dealt),
            )
        return nodes - (1 << self._depth), positions

    def counts(self, position: int) -> Numbers:
        """How many of the positions before this one each stream has had."""
        counts = np.array([position], np.int64)
        for level in range(self._depth):
            left = self._dealt_left(np.arange(1 << level, 2 << level), counts)
            counts = np.stack([left, counts - left], axis=1).reshape(-1)
        return counts[: self._streams]

    def _dealt_left(self, nodes: Numbers, counts: Numbers) -> Numbers:
        left: Any = self._totals[2 * nodes]
        both: Any = np.maximum(self._totals[nodes], 1)
        return np.asarray(
            counts // both * left + (counts % both * left + both // 2) // both, np.int64
        )
