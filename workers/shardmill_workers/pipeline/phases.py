"""Runs a plan's phases on an engine: largest task first, retried, journaled and fenced."""

import hashlib
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardmill_workers.concurrency import map_bounded
from shardmill_workers.engines.base import Call, Engine, SharedData, WorkerLostError
from shardmill_workers.errors import PassingStorageError, ShardmillError
from shardmill_workers.pipeline.commit import Publication
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.pipeline.journal import FinishedTask
from shardmill_workers.pipeline.plan import Advance, Payload, Phase, Result, Shared, Staging, Task
from shardmill_workers.pipeline.written import TaskGuard, Written, note_written
from shardmill_workers.storage.guard import guarding_writes

MOST_ATTEMPTS = 3


async def _fenced(
    phase: tuple[Callable[[], TaskGuard] | None, Any, Any], payload: object, advance: Advance
) -> tuple[object, Written]:
    new_guard, work, shared = phase
    guard = new_guard() if new_guard else None
    with guarding_writes(guard):
        return await work(shared, payload, advance), guard.written if guard else {}


def _division(tasks: Sequence[Task[Any]]) -> str:
    return hashlib.sha256(repr([(task.id, task.size) for task in tasks]).encode()).hexdigest()[:16]


class PhaseRunner:
    """The `Run` that a plan executes with."""

    def __init__(self, engine: Engine, control: JobControl, traffic: Counter[str]) -> None:
        self._engine, self._control, self._traffic = engine, control, traffic
        self._publication: Publication | None = None
        self.landmarks: tuple[str, ...] = ()
        self.written: Written = {}
        self.task_count = self.skipped_count = 0

    def attach(self, publication: Publication) -> TaskGuard:
        """Return the guard for what the plan writes itself."""
        self._publication = publication
        guard = publication.new_guard()
        guard.written = self.written
        return guard

    @property
    def staging(self) -> Staging:
        if self._publication is None:
            raise RuntimeError("this plan has no destination")
        return self._publication.staging

    @property
    def workers(self) -> int:
        return self._engine.workers

    async def announce(self, names: Sequence[str]) -> None:
        assert self._publication is not None
        await self._publication.announce(names)

    async def save_progress(self) -> None:
        if self._publication is not None and (journal := self._publication.journal):
            await journal.stop()
            await journal.save()

    def warn(self, message: str) -> None:
        self._control.warn(message)

    async def phase(self, phase: Phase[Shared, Payload, Result]) -> list[Result]:
        publication, progress = self._publication, self._control.progress
        journal = publication.journal if publication and phase.resumable else None
        if len({task.id for task in phase.tasks}) < len(phase.tasks):
            raise ValueError(f"tasks of phase {phase.name} share an id")
        results: dict[str, Result] = {}
        division = _division(phase.tasks)

        def accept(entry: FinishedTask) -> None:
            results[entry.task] = entry.result
            note_written(self.written, entry.written)

        async def run(task: Task[Payload]) -> None:
            accept(entry := await self._run_task(phase.name, division, shared, task))
            if journal:
                journal.add(entry)

        counted: Counter[str] = Counter()
        for task in phase.tasks if journal else ():
            if journal and (earlier := journal.take(phase.name, division, task.id)):
                accept(earlier)
                counted.update(earlier.counters)
        waiting = sorted((t for t in phase.tasks if t.id not in results), key=lambda t: -t.size)
        self.task_count += len(phase.tasks)
        self.skipped_count += len(results)
        total = sum(task.size for task in phase.tasks)
        progress.begin(phase.name, phase.unit, total, total - sum(task.size for task in waiting))
        progress.advance(0, counted)
        fenced = (publication.new_guard if publication else None, phase.work, phase.shared)
        with self.timed(phase.name):
            shared = SharedData(uuid.uuid4().hex, pickle.dumps((_fenced, fenced)))
            try:
                await map_bounded(run, waiting, self.workers)
            finally:
                self._engine.forget(shared)
        return [results[task.id] for task in phase.tasks]

    async def _run_task(
        self, phase: str, division: str, shared: SharedData, task: Task[Any]
    ) -> FinishedTask:
        control, payload = self._control, pickle.dumps(task.payload)
        call = Call(control.id, control.priority, control.roots, shared, payload, self.landmarks)
        reported = 0
        counted: Counter[str] = Counter()

        def on_progress(units: int, counters: Mapping[str, int]) -> None:
            nonlocal reported
            units = min(units, task.size - reported)
            reported += units
            counted.update(counters)
            control.progress.advance(units, counters)

        for _ in range(MOST_ATTEMPTS):
            try:
                report = await self._engine.run(call, on_progress)
            except (WorkerLostError, PassingStorageError) as error:
                failure = error
                if self._publication is not None:
                    self._publication.has_lost_workers = True
                control.progress.advance(0, {name: -count for name, count in counted.items()})
                counted.clear()
                continue
            on_progress(task.size, {})
            self._traffic.update(report.traffic)
            control.traffic.update(report.traffic)
            result, written = report.result
            return FinishedTask(phase, division, task.id, result, written, dict(counted))
        if isinstance(failure, PassingStorageError):
            raise failure
        raise ShardmillError(
            f"task {task.id} lost its worker {MOST_ATTEMPTS} times ({failure}); "
            "if memory ran out, use fewer --workers"
        )

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._control.phases.append({"name": name, "seconds": round(time.monotonic() - started, 3)})
