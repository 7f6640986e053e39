"""Runs a user's metric over batches, and checks all that it returns."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill_workers.analysis.metrics import PER_SAMPLE, Metric
from shardmill_workers.analysis.samples import Block
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers


def sample_range(first: int, last: int) -> str:
    return f"sample {first:,}" if first == last else f"samples {first:,} to {last:,}"


@contextmanager
def users_code(what: str, first: int, last: int) -> Iterator[None]:
    """Turn whatever it raises into a message that says where, in the data and in the code."""
    try:
        yield
    except ShardmillError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not _is_ours(frame.filename)]
        place = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
        raise ShardmillError(
            f"{what} failed on {sample_range(first, last)}: "
            f"{type(error).__name__}: {error!s:.1000}{place}"
        ) from error


def _is_ours(filename: str) -> bool:
    return "shardmill_workers" in filename or filename.endswith("contextlib.py")


def add_exactly(total: NDArray[np.int64], more: Integers, name: str) -> NDArray[np.int64]:
    result: NDArray[np.int64] = total + more.astype(np.int64, copy=False)
    if ((result < total) != (more < 0)).any():
        raise ShardmillError(f"the sum of metric {name} does not fit 64 bits; scale it down")
    return result


class CustomMeasure:
    """One metric's values over one task's samples."""

    def __init__(self, metric: Metric, start: int, stop: int, batch_size: int) -> None:
        self._metric, self._start, self._batch_size = metric, start, batch_size
        self._shape: tuple[int, ...] | None = None
        self._values = np.zeros(stop - start if metric.type == PER_SAMPLE else 0, np.int64)

    def add(self, block: Block) -> None:
        metric = self._metric
        for ids, batch in block.batches(self._batch_size, metric.arrays):
            with users_code(f"metric {metric.name}", ids[0], ids[-1]):
                returned = metric.function(batch)
                values = self._integers(returned, ids)
            if metric.type == PER_SAMPLE:
                self._place(values, ids)
            else:
                self._accumulate(values, ids)

    def result(self) -> Integers:
        return self._values if self._shape is None else self._values.reshape(self._shape)

    def _integers(self, returned: Any, ids: Integers) -> NDArray[np.int64]:
        if hasattr(returned, "detach"):
            returned = returned.detach().cpu()
            # numpy has no bfloat16.
            returned = (returned.float() if returned.is_floating_point() else returned).numpy()
        values = np.asarray(returned)
        if values.dtype.kind == "f":
            found = "NaN" if np.isnan(values).any() else "floats"
            raise self._wrong(found, ids, "DeepSpeed's files hold integers, so scale and round")
        if values.dtype.kind not in "iub":
            found = getattr(returned, "dtype", type(returned).__name__)
            raise self._wrong(f"a value of type {found}", ids, "return an array of integers")
        if values.dtype == np.uint64 and values.max(initial=0) >= 1 << 63:
            raise self._wrong(f"{values.max():,}", ids, "values must fit a signed 64-bit integer")
        return values.astype(np.int64)

    def _place(self, values: Integers, ids: Integers) -> None:
        if values.shape not in ((len(ids),), (len(ids), 1)):
            remedy = f"a batch of {len(ids):,} needs one value a sample, the shape ({len(ids)},)"
            raise self._wrong(f"the shape {values.shape}", ids, remedy)
        self._values[ids - self._start] = values.reshape(-1)

    def _accumulate(self, values: Integers, ids: Integers) -> None:
        if self._shape is None:
            self._shape, self._values = values.shape, np.zeros(values.size, np.int64)
        if values.shape != self._shape or not values.size:
            before = f", and it was {self._shape} before" if values.shape != self._shape else ""
            remedy = f"a sum needs one shape for all batches, with at least one entry{before}"
            raise self._wrong(f"the shape {values.shape}", ids, remedy)
        self._values = add_exactly(self._values, values.reshape(-1), self._metric.name)

    def _wrong(self, found: str, ids: Integers, remedy: str) -> ShardmillError:
        return ShardmillError(
            f"metric {self._metric.name} returned {found} for "
            f"{sample_range(ids[0], ids[-1])}; {remedy}"
        )
