"""The phases that build planned outputs: copy, check the sources' CRCs, seal shared files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.storage import Traits
from shardmill_workers.transfer.checksums import Audit, Coverage
from shardmill_workers.transfer.content import DAMAGED, Notes, SourceEntry
from shardmill_workers.transfer.entries import Sources
from shardmill_workers.transfer.lanes import BatchResult, Route, run_batch
from shardmill_workers.transfer.outputs import Output, schedule, signature
from shardmill_workers.transfer.packing import Book, Bookmark, Packed, bind
from shardmill_workers.transfer.sealing import Seal, seals_of, write_seals


class Outcome(NamedTuple):
    damaged: dict[str, str]
    """What is wrong with each source file that is."""
    notes: dict[str, dict[str, tuple[float, ...]]]
    """The names that each kind of finding concerns, with their figures."""


@dataclass(frozen=True)
class Transfer:
    """A schedule for building outputs, as plain data."""

    book: Book
    tasks: list[Task[Bookmark]]
    sources: Packed[Sources]
    seals: Packed[list[Seal]] | None
    shared: dict[str, int]
    """The sizes of the files that several tasks write."""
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
        batches, late_patches = schedule(outputs, destination)
        book, tasks = bind(outputs, batches)
        lanes = Counter(lane.output for batch in batches for lane in batch.lanes)
        shared = [outputs[n] for n in lanes if destination and (lanes[n] > 1 or n in late_patches)]
        return cls(
            book=book,
            tasks=tasks,
            sources=Packed(sources),
            seals=Packed(seals_of(outputs, late_patches)) if late_patches else None,
            shared={output.name: output.size for output in shared},
            source=source,
            writes=destination is not None,
            files=len(outputs),
            size=sum(output.size for output in outputs),
            signature=signature(outputs, batches),
        )

    async def execute(self, run: Run, name: str) -> Outcome:
        route = Route(self.source, run.staging if self.writes else None)
        await map_bounded(
            lambda file: storage.reserve(run.staging.path(file[0]), file[1]), self.shared.items(), 4
        )
        results = await run.phase(Phase(name, "bytes", _copy, (self.book, route), self.tasks))
        found, notes = Notes(), defaultdict[str, dict[str, tuple[float, ...]]](dict)
        for kind, subject, *figures in (note for result in results for note in result["notes"]):
            found.add((kind, subject), *figures)
        for kind, subject in sorted(found):
            notes[kind][subject] = found[kind, subject]
        damaged = dict(subject.split("\0", 1) for subject in notes.pop(DAMAGED, ()))
        for entry in await self._check(run, [result["read"] for result in results]):
            damaged.setdefault(entry.file.location, f"its entry {entry.name} fails its CRC")
        if self.seals and not damaged:
            crcs = [crcs for result in results for crcs in result["written"]]
            await _call(run, "seal", write_seals, (self.seals, run.staging), crcs)
        return Outcome(damaged, dict(notes))

    async def _check(self, run: Run, logs: list[str]) -> list[SourceEntry]:
        """Return the entries whose CRC is wrong, after reading what no output needed."""
        audit, book, tasks = await _call(run, "check", _audit, (self.sources, self.writes), logs)
        if not tasks:
            return list(audit.damaged)
        rest = book, Route(self.source, None, counts_gaps=False)
        phase = Phase("check the rest", "bytes", _copy, rest, tasks, resumable=False)
        coverage = Coverage(result["read"] for result in await run.phase(phase))
        return coverage.damaged_after(audit, self.sources.unpacked())


async def _call(run: Run, name: str, work: Any, shared: object, payload: object) -> Any:
    phase = Phase(name, "tasks", work, shared, [Task(name, 1, payload)], resumable=False)
    return (await run.phase(phase))[0]


async def _copy(shared: tuple[Book, Route], mark: Bookmark, advance: Advance) -> BatchResult:
    book, route = shared
    return await run_batch(*book.look_up(mark), route, advance)


async def _audit(
    shared: tuple[Packed[Sources], bool], logs: list[str], _advance: Advance
) -> tuple[Audit, Book, list[Task[Bookmark]]]:
    packed, only_those_read = shared
    audit = Coverage(logs).audit(packed.unpacked(), only_those_read)
    gaps = [Output("", [content]) for content in audit.unread]
    return audit._replace(unread=[]), *bind(gaps, schedule(gaps, None).batches)
