"""Shuffles by sorting: each document is told its place, tokenized where it lies, and then moved.

So the text is read in order, and the tokens move in large ranges. One pass of moving serves up to
`SLOTS` tasks' worth of tokens, and each further pass `SLOTS` times as much.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus import sizing, sorted_runs
from shardmill_workers.corpus.scratch import ScratchFile, ScratchPair, describe, write_part
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.sorted_runs import SortedRun
from shardmill_workers.formats.indexed import Integers, as_bytes
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.storage import FileInfo

_BLOCK_ENTRIES = 1 << 20
_RUNS_AT_ONCE = 16
_SEQUENCE_OVERHEAD = 16  # what sorting needs beyond a sequence's row


@dataclass(frozen=True)
class _Draw:
    documents: int
    taken: int
    seed: int


@dataclass(frozen=True)
class Order:
    file: ScratchFile
    """An int64 for each document of the corpus: its place in the output, or -1."""
    taken: int

    async def positions(self, first: int, documents: int) -> Integers:
        return np.frombuffer(
            await storage.read(FileInfo(**self.file), 8 * first, 8 * documents), "<i8"
        )


def _invert(draw: _Draw) -> Integers:
    order = np.arange(draw.documents, dtype=np.int64)
    np.random.default_rng(draw.seed).shuffle(order)
    positions = np.full(draw.documents, -1, "<i8")
    for start in range(0, draw.taken, _BLOCK_ENTRIES):
        stop = min(start + _BLOCK_ENTRIES, draw.taken)
        positions[order[start:stop]] = np.arange(start, stop)
    return positions


async def _write_order(location: str, draw: _Draw, advance: Advance) -> ScratchFile:
    positions = await asyncio.to_thread(_invert, draw)
    async with storage.create(location, positions.nbytes) as writer:
        for start in range(0, len(positions), _BLOCK_ENTRIES):
            await writer.write(as_bytes(block := positions[start : start + _BLOCK_ENTRIES]))
            advance(len(block))
    return await describe(location)


async def draw_order(run: Run, documents: int, taken: int, seed: int) -> Order:
    task = Task("order", documents, _Draw(documents, taken, seed))
    phase = Phase("order", "documents", _write_order, run.staging.scratch("order"), [task])
    return Order((await run.phase(phase))[0], taken)


class _Cell(NamedTuple):
    """Runs that hold all the documents of one key in a range of positions."""

    key: int
    positions: range
    runs: list[SortedRun]


@dataclass(frozen=True)
class _Move:
    sources: Sequence[SortedRun]
    slots: range
    positions: range
    location: str
    is_final: bool
    """Whether it gets all the documents of its positions, and so writes a part, not a run."""


async def _move(dtype: str, move: _Move, advance: Advance) -> ScratchPair | SortedRun:
    async def read(source: SortedRun) -> Sequences:
        found = await sorted_runs.read_slots(source["file"], move.slots, dtype)
        advance(found.ids.nbytes)
        return found

    sequences = Sequences.joined(await map_bounded(read, move.sources, _RUNS_AT_ONCE), dtype)
    sequences = await asyncio.to_thread(sequences.in_order)
    if move.is_final:
        return await write_part(move.location, sequences)
    return await sorted_runs.write_run(move.location, sequences, move.positions)


def _weight(stored: SortedRun) -> int:
    return stored["file"]["size"] + _SEQUENCE_OVERHEAD * stored["sequences"]


def _tasks(cell: _Cell, budget: int, folder: str) -> list[list[Task[_Move]]]:
    """For each range of positions that the cell is cut into, the tasks that fill it."""
    sources = [stored for stored in cell.runs if stored["sequences"]]
    total = sum(map(_weight, sources))
    cuts = min(-(-total // budget), sorted_runs.SLOTS)
    if not cuts:
        return []
    # With few positions left, two sources may be larger than the budget for ever.
    groups = (
        [sources] if len(cell.positions) <= cuts else sizing.pack(sources, _weight, budget * cuts)
    )
    sizes = [sum(stored["file"]["size"] for stored in group) // cuts for group in groups]
    found = []
    for low, high in pairwise(sorted_runs.SLOTS * cut // cuts for cut in range(cuts + 1)):
        positions = range(*(sorted_runs.slot_start(cell.positions, slot) for slot in (low, high)))
        tasks = []
        for number, group in enumerate(groups if positions else ()):
            name = f"{cell.key}-{positions.start}-{number}"
            move = _Move(group, range(low, high), positions, f"{folder}/{name}", len(groups) == 1)
            tasks.append(Task(name, sizes[number], move))
        found.append(tasks)
    return [tasks for tasks in found if tasks]


async def sort_runs(
    run: Run, runs_by_key: Sequence[list[SortedRun]], taken: int, dtype: str
) -> list[list[ScratchPair]]:
    """Return each key's parts, in order."""
    cells = [_Cell(key, range(taken), stored) for key, stored in enumerate(runs_by_key)]
    budget = sizing.bucket_bytes(sum(_weight(stored) for cell in cells for stored in cell.runs))
    parts: list[dict[int, ScratchPair]] = [{} for _ in runs_by_key]
    for level in count(1):
        folder = run.staging.scratch(f"shuffle-{level}")
        planned = [(cell.key, tasks) for cell in cells for tasks in _tasks(cell, budget, folder)]
        if not planned:
            break
        name = "shuffle" if level == 1 else f"shuffle {level}"
        every = [task for _, tasks in planned for task in tasks]
        results: Any = iter(await run.phase(Phase(name, "bytes", _move, dtype, every)))
        cells = []
        for key, tasks in planned:
            move, written = tasks[0].payload, [next(results) for _ in tasks]
            if move.is_final:
                parts[key][move.positions.start] = written[0]
            else:
                cells.append(_Cell(key, move.positions, written))
    return [[found[start] for start in sorted(found)] for found in parts]
