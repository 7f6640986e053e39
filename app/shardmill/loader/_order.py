"""Which window of which source stands at each position of the global order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.loader._curriculum import Ranking
from shardmill.loader._mixture import Mixture
from shardmill.loader._shuffle import Numbers, digest, shuffled
from shardmill.loader._stages import Draws
from shardmill_workers.formats.indexed import StoredDataset


@dataclass(frozen=True)
class MixedSource:
    dataset: StoredDataset
    windows: int
    weight: int
    identity: str
    """Follows the content, not the name: a dataset may move between two runs."""
    ranking: Ranking | None


class Order:
    def __init__(self, sources: Sequence[MixedSource], seed: int, shuffle: bool) -> None:
        self._shuffle = shuffle
        self._mixture = Mixture([source.weight for source in sources])
        self._windows = np.array([source.windows for source in sources], np.int64)
        self._keys = np.array([int(digest(seed, s.identity), 16) for s in sources], np.uint64)
        self._rankings = {at: s.ranking for at, s in enumerate(sources) if s.ranking}

    def locate(self, positions: Numbers, offsets: Numbers) -> tuple[Numbers, Numbers]:
        """The sources, and the places in them. `offsets` carries over from an earlier mix."""
        sources, counts = self._mixture.locate(positions)
        counts, keys = counts + offsets[sources], self._keys[sources]
        draws = Draws.in_epochs(counts, self._windows[sources], keys)
        ranked = [
            (ranking, np.flatnonzero(sources == at)) for at, ranking in self._rankings.items()
        ]
        for ranking, chosen in ranked:
            draws.put(chosen, ranking.stages.draw(counts[chosen], keys[chosen]))
        places = shuffled(draws.place, draws.size, draws.key) if self._shuffle else draws.place
        return sources, draws.first + places

    def windows(self, sources: Numbers, places: Numbers) -> Numbers:
        """Look up the places that are in a ranking. Apart from `locate`, because it reads."""
        windows = places.copy()
        for at, ranking in self._rankings.items():
            chosen = sources == at
            windows[chosen] = ranking.windows(places[chosen])
        return windows
