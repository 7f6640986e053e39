"""Sorts samples by a metric's value, and equal ones by their id."""

from collections.abc import Iterator

import numpy as np

from shardmill_workers.formats.indexed import Integers

_BLOCK = 1 << 19


class Ranking:
    """Packs each value above its sample's id in one word, and sorts those in place.

    That takes 8 bytes a sample, and is several times faster than a stable `argsort`, which
    remains for values too far apart to leave room for the ids.
    """

    def __init__(self, count: int, least: int, most: int) -> None:
        self._least = least
        self._id_bits = np.uint64((count - 1).bit_length())
        self._packed = (most - least).bit_length() + int(self._id_bits) <= 64
        self._keys = np.empty(count, np.uint64)
        self._order: Integers | None = None

    def place(self, start: int, values: Integers) -> None:
        keys = self._keys[start : start + len(values)]
        # Wraps around for a range beyond 63 bits, which is right once read as unsigned.
        np.subtract(values.astype(np.int64), self._least, out=keys.view(np.int64))
        if self._packed:
            keys <<= self._id_bits
            keys |= np.arange(start, start + len(keys), dtype=np.uint64)

    def sort(self) -> None:
        if not self._packed:
            self._order = self._keys.argsort(kind="stable")
        self._keys.sort()

    def ids(self) -> Iterator[Integers]:
        mask = np.uint64((1 << int(self._id_bits)) - 1)
        for start in range(0, len(self._keys), _BLOCK):
            block = slice(start, start + _BLOCK)
            yield self._keys[block] & mask if self._order is None else self._order[block]

    def groups(self) -> tuple[Integers, Integers]:
        """The distinct values; and where each one's samples start, then the number of samples."""
        shift = self._id_bits if self._packed else np.uint64(0)
        found = [np.zeros(1, np.int64)]
        for start in range(0, len(self._keys), _BLOCK):
            block = self._keys[start : start + _BLOCK + 1] >> shift
            found.append(np.flatnonzero(block[1:] != block[:-1]) + start + 1)
        edges = np.concatenate([*found, [len(self._keys)]])
        del found
        keys = self._keys[edges[:-1]]
        keys >>= shift
        values = keys.view(np.int64)
        values += self._least
        return values, edges
