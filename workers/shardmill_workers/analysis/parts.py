"""The values that tasks hand to later ones, through the scratch folder."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardmill_workers import storage
from shardmill_workers.concurrency import read_ahead
from shardmill_workers.errors import StorageError
from shardmill_workers.formats.indexed import Integers, as_bytes
from shardmill_workers.pipeline.plan import Staging

_PARTS_AHEAD = 3


class Part(TypedDict):
    """One metric's values for the samples from `start` to `stop`, or their sum."""

    name: str
    start: int
    stop: int
    min: int
    max: int
    shape: list[int]


def smallest_dtype(least: int, most: int) -> str:
    """The one that DeepSpeed picks."""
    names = (f"{'u' if least >= 0 else ''}int{bits}" for bits in (8, 16, 32, 64))
    return next(
        name for name in names if np.iinfo(name).min <= least and most <= np.iinfo(name).max
    )


async def write_part(
    staging: Staging, metric: str, start: int, stop: int, values: Integers
) -> Part:
    part = Part(
        name=f"{metric}.{start}",
        start=start,
        stop=stop,
        min=int(values.min()),
        max=int(values.max()),
        shape=list(values.shape),
    )
    data = as_bytes(values, smallest_dtype(part["min"], part["max"]))
    await storage.write_file(staging.scratch(part["name"]), data)
    return part


def read_parts(staging: Staging, parts: Sequence[Part]) -> AsyncGenerator[Integers, None]:
    """Yield each part's values, flat. Use `contextlib.aclosing`."""

    async def read(part: Part) -> Integers:
        return await read_scratch(staging, part["name"], smallest_dtype(part["min"], part["max"]))

    return read_ahead(read, parts, _PARTS_AHEAD)


async def read_scratch(staging: Staging, name: str, dtype: DTypeLike) -> NDArray[Any]:
    file = await storage.stat(staging.scratch(name))
    if file is None:
        raise StorageError(
            f"{staging.scratch(name)} was removed while the job ran, or the destination is not "
            "on storage that every worker sees"
        )
    return np.frombuffer(await storage.read(file), dtype)
