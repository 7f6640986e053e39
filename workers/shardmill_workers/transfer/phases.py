"""The phases that build planned outputs: copy, check the sources' CRCs, seal shared files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.storage import Traits
from shardmill_workers.transfer.checksums import Audit, Coverage
from shardmill_workers.transfer.content import DAMAGED, Notes, SourceEntry
from shardmill_workers.transfer.entries import Sources
from shardmill_workers.transfer.lanes import Route, TaskResult, run_lanes
from shardmill_workers.transfer.outputs import Output, signature
from shardmill_workers.transfer.packing import Packed, PagedPlan, PageMark, bind
from shardmill_workers.transfer.scheduling import schedule
from shardmill_workers.transfer.sealing import Seal, fill_seals, seals_of, write_seals
from shardmill_workers.transfer.uploads import (
    SharedFile,
    anew_if_lost,
    begin_uploads,
    finish_uploads,
)


class Outcome(NamedTuple):
    damaged: dict[str, str]
    """What is wrong with each source file that is."""
    notes: dict[str, dict[str, tuple[float, ...]]]
    """The names that each kind of finding concerns, with their figures."""


class Transfer(NamedTuple):
    """A schedule for building outputs, as plain data."""

    pages: PagedPlan
    tasks: list[Task[PageMark]]
    sources: Packed[Sources]
    seals: Packed[list[Seal]] | None
    shared: dict[int, SharedFile]
    is_uploaded: bool
    source: Traits
    writes: bool
    files: int
    size: int
    signature: str

    @classmethod
    def plan(
        cls,
        outputs: Sequence[Output],
        sources: Sources,
        source: Traits,
        destination: Traits | None,
    ) -> "Transfer":
        """With a destination, the entries that are read get checked; without one, all do."""
        groups, late_patches, in_parts = schedule(outputs, source, destination)
        pages, tasks = bind(outputs, groups)
        lanes = Counter(lane.output for group in groups for lane in group.lanes)
        seals = seals_of(outputs, late_patches)
        late = defaultdict[int, list[tuple[int, int]]](list)
        for seal in seals if in_parts else ():
            late[seal.output].append((seal.offset, seal.patch.size))
        shared = in_parts or [
            n for n in lanes if destination and (lanes[n] > 1 or n in late_patches)
        ]
        return cls(
            pages=pages,
            tasks=tasks,
            sources=Packed(sources),
            seals=Packed(seals) if seals else None,
            shared={n: SharedFile(outputs[n].name, outputs[n].size, late[n]) for n in shared},
            is_uploaded=bool(in_parts),
            source=source,
            writes=destination is not None,
            files=len(outputs),
            size=sum(output.size for output in outputs),
            signature=signature(outputs, groups),
        )

    async def execute(self, run: Run, name: str) -> Outcome:
        return await anew_if_lost(partial(self._build, run, name))

    async def _build(self, run: Run, name: str, suffix: str) -> Outcome:
        route = Route(self.source, run.staging if self.writes else None)
        if self.is_uploaded:
            route = route._replace(targets=await begin_uploads(run, self.shared, suffix))
        else:
            await map_bounded(
                lambda f: storage.reserve(run.staging.path(f.name), f.size), self.shared.values(), 4
            )
        copying = Phase(name + suffix, "bytes", _copy, (self.pages, route), self.tasks)
        results = await run.phase(copying)
        found, notes = Notes(), defaultdict[str, dict[str, tuple[float, ...]]](dict)
        for kind, subject, *figures in (note for result in results for note in result["notes"]):
            found.add((kind, subject), *figures)
        for kind, subject in sorted(found):
            notes[kind][subject] = found[kind, subject]
        damaged = dict(subject.split("\0", 1) for subject in notes.pop(DAMAGED, ()))
        for entry in await self._check(run, [result["read"] for result in results]):
            damaged.setdefault(entry.file.location, f"its entry {entry.name} fails its CRC")
        if not damaged:
            await self._finish(run, route, results, suffix)
        return Outcome(damaged, dict(notes))

    async def _finish(self, run: Run, route: Route, results: list[TaskResult], suffix: str) -> None:
        crcs = [crcs for result in results for crcs in result["written"]]
        if route.targets:
            fills = await _call(run, "seal", fill_seals, self.seals, crcs) if self.seals else []
            tags = [tag for result in results for tag in result["parts"]]
            await finish_uploads(run, route.targets, tags, fills, suffix)
        elif self.seals:
            await _call(run, "seal", write_seals, (self.seals, run.staging), crcs)

    async def _check(self, run: Run, logs: list[str]) -> list[SourceEntry]:
        """Return the entries whose CRC is wrong, after reading what no output needed."""
        audit, pages, tasks = await _call(run, "check", _audit, (self.sources, self.writes), logs)
        if not tasks:
            return list(audit.damaged)
        rest = pages, Route(self.source, None, counts_gaps=False)
        phase = Phase("check the rest", "bytes", _copy, rest, tasks, resumable=False)
        coverage = Coverage(result["read"] for result in await run.phase(phase))
        return coverage.damaged_after(audit, self.sources.unpacked())


async def _call(run: Run, name: str, work: Any, shared: object, payload: object) -> Any:
    phase = Phase(name, "tasks", work, shared, [Task(name, 1, payload)], resumable=False)
    return (await run.phase(phase))[0]


async def _copy(shared: tuple[PagedPlan, Route], mark: PageMark, advance: Advance) -> TaskResult:
    pages, route = shared
    return await run_lanes(*pages.look_up(mark), route, advance)


async def _audit(
    shared: tuple[Packed[Sources], bool], logs: list[str], _advance: Advance
) -> tuple[Audit, PagedPlan, list[Task[PageMark]]]:
    packed, only_those_read = shared
    audit = Coverage(logs).audit(packed.unpacked(), only_those_read)
    gaps = [Output("", [content]) for content in audit.unread]
    return audit._replace(unread=[]), *bind(gaps, schedule(gaps, None, None).groups)
