"""The phases that build planned outputs: copy, check the sources' CRCs, seal shared files."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.storage import Traits
from shardmill_workers.transfer.checksums import Coverage, Stretch, whole_crc
from shardmill_workers.transfer.content import Entry, Stored
from shardmill_workers.transfer.lanes import BatchResult, Route, run_batch
from shardmill_workers.transfer.outputs import Batch, Output, schedule

_PATCHES_AT_ONCE = 16


class _Recipes(NamedTuple):
    outputs: Sequence[Output]
    entries: Mapping[int, Entry]


class _Packed:
    """Recipes that stay bytes in the coordinating process, which never looks into them."""

    def __init__(self, recipes: _Recipes) -> None:
        self._pickled = pickle.dumps(recipes)

    @cached_property
    def recipes(self) -> _Recipes:
        recipes: _Recipes = pickle.loads(self._pickled)
        return recipes

    def __getstate__(self) -> dict[str, bytes]:
        return {"_pickled": self._pickled}


class _Shared(NamedTuple):
    packed: _Packed
    route: Route


class _Audit(NamedTuple):
    damaged: list[Entry]
    gaps: _Packed
    batches: list[Batch]
    partial: list[tuple[Entry, int]]
    """The entries with gaps, and the share of their CRC that is known."""


class Outcome(NamedTuple):
    damaged: list[Entry]
    notes: dict[str, list[str]]
    """The names that each kind of finding concerns."""


@dataclass(frozen=True)
class Transfer:
    """A schedule for building outputs, as plain data."""

    packed: _Packed
    source: Traits
    batches: list[Batch]
    late_patches: dict[int, list[int]]
    writes: bool
    files: int
    size: int

    @classmethod
    def plan(
        cls,
        outputs: Sequence[Output],
        entries: Mapping[int, Entry],
        source: Traits,
        destination: Traits | None,
    ) -> "Transfer":
        """With a destination, the entries that are read get checked; without one, all do."""
        batches, late_patches = schedule(outputs, destination)
        packed, size = _Packed(_Recipes(outputs, entries)), sum(output.size for output in outputs)
        return cls(
            packed, source, batches, late_patches, destination is not None, len(outputs), size
        )

    async def execute(self, run: Run, name: str) -> Outcome:
        shared = _Shared(self.packed, Route(self.source, run.staging if self.writes else None))
        results = await run.phase(Phase(name, "bytes", _copy, shared, _tasks(self.batches)))
        damaged = await _check(run, shared, [result["read"] for result in results])
        if self.late_patches and not damaged:
            crcs = [crcs for result in results for crcs in result["written"]]
            await _call(run, "seal", _seal, shared, (self.late_patches, crcs))
        notes = defaultdict(list)
        for kind, subject in sorted({tuple(n) for result in results for n in result["notes"]}):
            notes[kind].append(subject)
        return Outcome(damaged, dict(notes))


def _tasks(batches: Iterable[Batch]) -> list[Task[Batch]]:
    return [Task(str(number), batch.size, batch) for number, batch in enumerate(batches)]


async def _call(run: Run, name: str, work: Any, shared: object, payload: object) -> Any:
    phase = Phase(name, "tasks", work, shared, [Task(name, 1, payload)], resumable=False)
    return (await run.phase(phase))[0]


async def _copy(shared: _Shared, batch: Batch, advance: Advance) -> BatchResult:
    return await run_batch(shared.packed.recipes.outputs, batch, shared.route, advance)


async def _check(run: Run, shared: _Shared, logs: list[str]) -> list[Entry]:
    """Return the entries whose CRC is wrong, after reading what no output needed."""
    audit: _Audit = await _call(run, "check", _audit, shared, logs)
    if not audit.partial:
        return audit.damaged
    rest = _Shared(audit.gaps, Route(shared.route.source, None, counts_gaps=False))
    phase = Phase("check the rest", "bytes", _copy, rest, _tasks(audit.batches), resumable=False)
    coverage = Coverage(result["read"] for result in await run.phase(phase))
    late = [
        entry
        for entry, known in audit.partial
        if known ^ whole_crc(coverage.stretches(entry), entry.size) != entry.crc
    ]
    return sorted(audit.damaged + late, key=lambda entry: entry.number)


async def _audit(shared: _Shared, logs: list[str], _advance: Advance) -> _Audit:
    entries, coverage = shared.packed.recipes.entries, Coverage(logs)
    damaged, partial, gaps = [], [], []
    for entry in (entries[number] for number in (coverage if shared.route.staging else entries)):
        if entry.crc is None:
            continue
        known, missing = coverage.tile(entry)
        if missing:
            partial.append((entry, known))
            gaps += [Output("", [Stored(entry, start, length)]) for start, length in missing]
        elif known != entry.crc:
            damaged.append(entry)
    return _Audit(damaged, _Packed(_Recipes(gaps, {})), schedule(gaps, None).batches, partial)


async def _seal(
    shared: _Shared, payload: tuple[dict[int, list[int]], list[list[int]]], _advance: Advance
) -> None:
    late_patches, written = payload
    stretches: defaultdict[tuple[int, int], list[Stretch]] = defaultdict(list)
    for number, segment, start, length, crc in written:
        stretches[number, segment].append((start, length, crc))
    staging = shared.route.staging
    assert staging is not None
    writes = []
    for number, indices in late_patches.items():
        output = shared.packed.recipes.outputs[number]
        segments, bounds = output.segments, output.bounds()
        for index in indices:
            patch = segments[index]
            assert isinstance(patch, Patch)
            covered = [index - back for _, back in patch.slots]
            crcs = [whole_crc(stretches[number, i], segments[i].size) for i in covered]
            writes.append((staging.path(output.name), bounds[index], patch.filled(crcs)))

    async def write(patch: tuple[str, int, bytes]) -> None:
        async with storage.write_at(patch[0], patch[1]) as writer:
            await writer.write(patch[2])

    await map_bounded(write, writes, _PATCHES_AT_ONCE)
