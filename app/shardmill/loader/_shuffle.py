"""Shuffles without a table. Saved states rely on this arithmetic, so it can never change."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 8
_GOLDEN = 0x9E3779B97F4A7C15
# A Feistel network on fewer cells favours some orders.
_SHORTEST_SIDE = 6


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def subkeys(keys: Keys, numbers: Numbers) -> Keys:
    """An unrelated key for each number."""
    return _scramble(keys + (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN))


def shuffled(places: Numbers, sizes: Numbers, keys: Keys) -> Numbers:
    """What stands at each place of the shuffle of `range(size)` that its key selects.

    A Feistel network permutes the smallest square that holds the range. A number that lands
    outside the range goes through again, which keeps the mapping one to one.
    """
    sides = np.maximum(np.sqrt(sizes - 1).astype(np.int64) + 1, _SHORTEST_SIDE).astype(np.uint64)
    found = _permute_square(places, sides, keys)
    outside = np.flatnonzero(found >= sizes)
    while len(outside):
        found[outside] = _permute_square(found[outside], sides[outside], keys[outside])
        outside = outside[found[outside] >= sizes[outside]]
    return found


def _permute_square(cells: Numbers, sides: Keys, keys: Keys) -> Numbers:
    left, right = np.divmod(cells.astype(np.uint64), sides)
    half = np.uint64(32)
    for number in range(1, _ROUNDS + 1):
        noise = _scramble((keys + np.uint64(number * _GOLDEN % (1 << 64))) ^ right)
        left += (noise >> half) * sides >> half
        # The sum modulo the side: below it, the difference wraps around and loses.
        left, right = right, np.minimum(left, left - sides)
    return np.asarray(left * sides + right).view(np.int64)


def _scramble(values: Keys) -> Keys:
    """SplitMix64's finalizer, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
