"""The map step: all the metrics of one pass, over one range of samples, from one read."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from shardmill_workers import storage
from shardmill_workers.analysis import builtin, lending
from shardmill_workers.analysis.custom import CustomMeasure
from shardmill_workers.analysis.metrics import (
    BUILT_IN,
    FREQUENCIES,
    RARITY,
    SEQLEN,
    SEQLEN_RARITY,
    Metric,
    load_plugin,
)
from shardmill_workers.analysis.parts import Part, read_parts, read_scratch, write_part
from shardmill_workers.analysis.samples import Block, Samples
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers, as_bytes
from shardmill_workers.pipeline.plan import Advance, Staging

_RARITY_TABLE = "rarities"
_WRITES_AT_ONCE = 4


@dataclass(frozen=True)
class Settings:
    samples: Samples
    pad_id: int | None
    vocab_size: int | None
    batch_size: int
    loan: str | None
    """The key of the metrics that a Python caller lent, if any."""

    def users_metric(self, name: str) -> Metric | None:
        """A caller's metric comes before a built-in one of its name, and that before a plug-in."""
        lent = lending.borrow(self.loan).metrics if self.loan else {}
        return lent.get(name) or (None if name in BUILT_IN else load_plugin(name))


@dataclass(frozen=True)
class Pass:
    settings: Settings
    staging: Staging
    built_in: tuple[str, ...]
    custom: tuple[str, ...] = ()
    seqlen_weight: int = 0


class Mapped(TypedDict):
    parts: dict[str, Part]
    longest: int


class _BuiltInMeasures:
    def __init__(self, job: Pass, start: int, stop: int, table: builtin.Floats | None) -> None:
        self._job, self._start, self._table = job, start, table
        self._pad_id = job.settings.pad_id
        self._counter = builtin.TokenCounter(self._pad_id, job.settings.vocab_size)
        self._wants_lengths = bool({SEQLEN, SEQLEN_RARITY} & set(job.built_in))
        self.sizes = np.zeros(stop - start, np.int64)
        self._lengths = np.zeros(stop - start, np.int64)
        self._rarities = np.zeros(stop - start)

    def add(self, block: Block) -> None:
        span = slice(block.first - self._start, block.stop - self._start)
        self.sizes[span] += np.diff(block.edges)
        if FREQUENCIES in self._job.built_in:
            self._counter.add(block)
        if self._wants_lengths:
            builtin.add_lengths(self._lengths[span], block, self._pad_id)
        if self._table is not None:
            builtin.add_rarities(self._rarities[span], block, self._table, self._pad_id)

    def values(self, name: str) -> Integers:
        if name == FREQUENCIES:
            return self._counter.counts()
        if name == SEQLEN:
            return self._lengths
        rarities = self._rarities.astype(np.int64)
        if name == RARITY:
            return rarities
        if (int(self._lengths.max()) + 1) * self._job.seqlen_weight >= 1 << 63:
            raise ShardmillError(
                f"{SEQLEN_RARITY} does not fit 64 bits for sample "
                f"{self._start + int(self._lengths.argmax()):,}, which has "
                f"{self._lengths.max():,} tokens; measure windows, with --seq-len"
            )
        return self._lengths * self._job.seqlen_weight + rarities


async def measure_range(job: Pass, span: tuple[int, int], advance: Advance) -> Mapped:
    settings, (start, stop) = job.settings, span
    table = None
    if {RARITY, SEQLEN_RARITY} & set(job.built_in):
        table = await read_scratch(job.staging, _RARITY_TABLE, np.float64)
    built_in = _BuiltInMeasures(job, start, stop, table)
    custom = {
        name: CustomMeasure(metric, start, stop, settings.batch_size)
        for name in job.custom
        if (metric := settings.users_metric(name))
    }
    lengths_suffice = job.built_in == (SEQLEN,) and settings.pad_id is None
    blocks = settings.samples.blocks(
        start,
        stop,
        lengths=bool(job.built_in),
        tokens=bool(custom) or not lengths_suffice,
        whole_samples=bool(custom),
    )
    async with aclosing(blocks):
        async for block in blocks:
            # Lets the next reads start, and a cancellation arrive.
            await asyncio.sleep(0)
            if job.built_in:
                built_in.add(block)
            for measure in custom.values():
                measure.add(block)
            advance(block.finished)

    async def save(name: str) -> tuple[str, Part]:
        values = custom[name].result() if name in custom else built_in.values(name)
        return name, await write_part(job.staging, name, start, stop, values)

    parts = await map_bounded(save, [*job.built_in, *custom], _WRITES_AT_ONCE)
    return Mapped(parts=dict(parts), longest=int(built_in.sizes.max()))


async def sum_counts(staging: Staging, parts: list[Part]) -> Integers:
    counts = np.zeros(0, np.int64)
    async with aclosing(read_parts(staging, parts)) as tables:
        async for table in tables:
            counts = builtin.add_padded(counts, table.astype(np.int64))
    return counts


async def make_rarity_table(job: Pass, counted: list[Mapped], _advance: Advance) -> int:
    """Made once, so that workers whose `log` rounds differently still agree."""
    counts = await sum_counts(job.staging, [task["parts"][FREQUENCIES] for task in counted])
    longest = max(task["longest"] for task in counted)
    table, seqlen_weight = builtin.rarity_table(counts, job.settings.pad_id, longest)
    await storage.write_file(job.staging.scratch(_RARITY_TABLE), as_bytes(table))
    return seqlen_weight
