"""The order of a curriculum. Saved states rely on this arithmetic, so it can never change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.loader._mixture import Mixture
from shardmill.loader._shuffle import Keys, Numbers, subkeys


@dataclass(frozen=True)
class Draws:
    """Each draw is `first` plus what stands at `place` in a shuffle of `range(size)` by `key`."""

    first: Numbers
    place: Numbers
    size: Numbers
    key: Keys

    @classmethod
    def in_epochs(cls, counts: Numbers, sizes: Numbers, keys: Keys) -> "Draws":
        epochs, places = np.divmod(counts, sizes)
        return cls(np.zeros_like(places), places, sizes, subkeys(keys, epochs))

    def put(self, chosen: Numbers, others: "Draws") -> None:
        for name, values in vars(others).items():
            getattr(self, name)[chosen] = values


class Stages:
    """From `starts[i]` draws on, the easiest `pools[i]` samples are admitted.

    The samples that a stage adds are its band, which has a shuffle of its own. A stage mixes
    the bands by what is left of each, so that no sample comes again while an admitted one
    waits. When none waits, a new lap begins.
    """

    def __init__(self, starts: Sequence[int], pools: Sequence[int]) -> None:
        self._starts = np.array(starts, np.int64)
        self._edges = np.array([0, *pools], np.int64)
        self._sizes = np.diff(self._edges)
        # At the start of each stage: the lap, and how many samples each band has given in it.
        self._laps, self._used = [0], [np.zeros(1, np.int64)]
        for stage, length in enumerate(np.diff(self._starts).tolist()):
            lap, used, sizes = self._laps[stage], self._used[stage], self._sizes[: stage + 1]
            if length > (waiting := int((sizes - used).sum())):
                laps, last = divmod(length - waiting - 1, pools[stage])
                lap, used, length = lap + 1 + laps, np.zeros_like(used), last + 1
            self._laps.append(lap)
            self._used.append(np.append(used + Mixture((sizes - used).tolist()).counts(length), 0))

    def draw(self, counts: Numbers, keys: Keys) -> Draws:
        """Places in the ranking by difficulty, for the draws with these numbers."""
        draws = Draws(counts.copy(), counts.copy(), counts.copy(), keys.copy())
        stages = self._starts.searchsorted(counts, "right") - 1
        for stage in np.unique(stages).tolist():
            chosen = np.flatnonzero(stages == stage)
            draws.put(
                chosen, self._in_stage(stage, counts[chosen] - self._starts[stage], keys[chosen])
            )
        return draws

    def _in_stage(self, stage: int, counts: Numbers, keys: Keys) -> Draws:
        used, sizes = self._used[stage], self._sizes[: stage + 1]
        pool, waiting = int(sizes.sum()), int((sizes - used).sum())
        bands, places = Mixture((sizes - used).tolist()).locate(counts)
        places = places + used[bands]
        laps = np.full(len(counts), self._laps[stage], np.int64)
        later = np.flatnonzero(counts >= waiting)
        laps[later] += 1 + (counts[later] - waiting) // pool
        in_lap = (counts[later] - waiting) % pool
        if stage < len(self._starts) - 1:
            bands[later], places[later] = Mixture(sizes.tolist()).locate(in_lap)
            spans = sizes[bands]
        else:  # no stage follows that must know what each band has left: shuffle them as one
            spans = sizes[bands]
            bands[later], places[later], spans[later] = 0, in_lap, pool
        return Draws(self._edges[bands], places, spans, subkeys(subkeys(keys, laps), bands))
