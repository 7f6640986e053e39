"""The reduce step: turns the map step's parts into the files that DeepSpeed's sampler reads."""

from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shardmill_workers.analysis import manifest
from shardmill_workers.analysis.custom import add_exactly, sample_range
from shardmill_workers.analysis.mapping import sum_counts
from shardmill_workers.analysis.parts import Part, read_parts, smallest_dtype
from shardmill_workers.analysis.ranking import Ranking
from shardmill_workers.analysis.summary import summarize
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers, PairWriter
from shardmill_workers.pipeline.plan import Advance, Staging

Step = Literal["by_sample", "by_value", "sum", "sum_counts"]

_PERCENTILE_ROWS = 100


@dataclass(frozen=True)
class Reduction:
    metric: str
    step: Step
    parts: list[Part]

    @property
    def samples(self) -> int:
        return self.parts[-1]["stop"]

    @property
    def bounds(self) -> tuple[int, int]:
        return min(part["min"] for part in self.parts), max(part["max"] for part in self.parts)

    def writer(self, staging: Staging, role: str, dtype: str, entries: int) -> PairWriter:
        prefix = manifest.file_prefix(self.metric, role)
        data, index = staging.path(f"{prefix}.bin"), staging.path(f"{prefix}.idx")
        return PairWriter(data, index, dtype, "deepspeed", entries)


async def reduce_metric(staging: Staging, job: Reduction, advance: Advance) -> dict[str, Any]:
    """Return what this step adds to the metric's summary."""
    if job.step == "by_sample":
        await _write_by_sample(staging, job, advance)
        return {}
    if job.step == "by_value":
        return await _write_by_value(staging, job, advance)
    total = await (
        sum_counts(staging, job.parts) if job.step == "sum_counts" else _sum(staging, job)
    )
    dtype = smallest_dtype(int(total.min()), int(total.max()))
    async with job.writer(staging, manifest.METRIC_VALUE, dtype, len(total)) as writer:
        await writer.write_tokens(total)
        writer.add_sequences(np.array([len(total)]))
    summary = summarize(np.sort(total), np.arange(len(total) + 1))
    return {**summary, "total": sum(total.tolist())}


def _ones(count: int) -> Integers:
    return np.broadcast_to(np.int32(1), count)


async def _write_by_sample(staging: Staging, job: Reduction, advance: Advance) -> None:
    dtype = smallest_dtype(*job.bounds)
    async with (
        job.writer(staging, manifest.SAMPLE_TO_METRIC, dtype, job.samples) as writer,
        aclosing(read_parts(staging, job.parts)) as parts,
    ):
        writer.add_sequences(_ones(job.samples))
        async for values in parts:
            await writer.write_tokens(values)
            advance(len(values) // 2)  # the index, which follows, is the other half


async def _write_by_value(staging: Staging, job: Reduction, advance: Advance) -> dict[str, Any]:
    ranking, placed = Ranking(job.samples, *job.bounds), 0
    async with aclosing(read_parts(staging, job.parts)) as parts:
        async for values in parts:
            ranking.place(placed, values)
            placed += len(values)
            advance(len(values) // 3)
    ranking.sort()
    values, edges = ranking.groups()
    summary = summarize(values, edges)
    merged = np.append(edges[: -1 : max(1, len(values) // _PERCENTILE_ROWS)], job.samples)
    value_type, id_type = smallest_dtype(*job.bounds), smallest_dtype(0, job.samples - 1)

    async def write(file: tuple[str, str, Iterable[Integers], Integers]) -> None:
        role, dtype, blocks, sizes = file
        async with job.writer(staging, role, dtype, int(sizes.sum())) as writer:
            writer.add_sequences(sizes)
            for block in blocks:
                await writer.write_tokens(block)
                advance(len(block) // 3)

    files: list[tuple[str, str, Iterable[Integers], Integers]] = [
        (manifest.INDEX_TO_METRIC, value_type, [values], _ones(len(values))),
        (manifest.INDEX_TO_SAMPLE, id_type, ranking.ids(), np.diff(edges)),
        (manifest.PERCENTILE_MERGED, id_type, ranking.ids(), np.diff(merged)),
    ]
    await map_bounded(write, files, len(files))
    return summary


async def _sum(staging: Staging, job: Reduction) -> Integers:
    shape = job.parts[0]["shape"]
    for part in job.parts:
        if part["shape"] != shape:
            raise ShardmillError(
                f"metric {job.metric} returned the shape {tuple(part['shape'])} for "
                f"{sample_range(part['start'], part['stop'] - 1)}; a sum needs one shape for all "
                f"batches, and it was {tuple(shape)} before"
            )
    total = np.zeros(shape, np.int64).reshape(-1)
    async with aclosing(read_parts(staging, job.parts)) as parts:
        async for values in parts:
            total = add_exactly(total, values, job.metric)
    return total
