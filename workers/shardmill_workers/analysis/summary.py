"""What the result says of a metric's values."""

from typing import Any

import numpy as np

from shardmill_workers.formats.indexed import Integers

_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
_MOST_BINS = 20


def summarize(values: Integers, edges: Integers) -> dict[str, Any]:
    """Describe sorted data: `values[i]` fills its places from `edges[i]` to `edges[i + 1]`."""
    count, least, most = int(edges[-1]), int(values[0]), int(values[-1])
    width = -(-(most - least + 1) // _MOST_BINS)
    starts = list(range(least, most + 1, width))
    below = edges[values.searchsorted(np.array(starts, values.dtype))]
    # By nearest rank, so that each is a value that occurs.
    ranks = [-(-count * percent // 100) - 1 for percent in _PERCENTILES]
    at_ranks = values[edges.searchsorted(ranks, "right") - 1].tolist()
    return {
        "count": count,
        "min": least,
        "max": most,
        "mean": float(np.multiply(values, np.diff(edges), dtype=np.float64).sum()) / count,
        "percentiles": dict(zip(map(str, _PERCENTILES), at_ranks, strict=True)),
        "histogram": {
            "edges": [*starts, starts[-1] + width],
            "counts": np.diff(below, append=count).tolist(),
        },
    }
