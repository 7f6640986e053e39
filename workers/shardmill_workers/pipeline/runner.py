"""Takes one request through plan, tasks and commit."""

import pickle
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.concurrency import map_bounded
from shardmill_workers.engines.base import Call, Engine, SharedData, WorkerLostError
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.commit import Publication
from shardmill_workers.pipeline.plan import (
    Advance,
    Payload,
    Phase,
    Plan,
    Result,
    Shared,
    Staging,
    Task,
)
from shardmill_workers.pipeline.progress import Progress
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.storage.scope import storage_scope

MOST_ATTEMPTS = 3


async def _always_owner() -> bool:
    return True


@dataclass
class JobControl:
    """The link between a running job and the daemon or command that started it."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Stays the same when a daemon takes an interrupted job up again."""
    priority: int = 0
    roots: tuple[str, ...] | None = None
    is_owner: Callable[[], Awaitable[bool]] = _always_owner
    """Asked before committing, and before removing what a failed attempt wrote."""
    keep_partial: bool = False
    """Set this before cancelling the job's asyncio task to leave the job resumable."""
    progress: Progress = field(default_factory=Progress)
    warnings: list[str] = field(default_factory=list)
    phases: list[dict[str, Any]] = field(default_factory=list)
    """The name and seconds of each finished phase."""


async def run_job(request: JobRequest, engine: Engine, control: JobControl) -> dict[str, Any]:
    """Return the job's result, or raise `ShardmillError`. Cancel it as any asyncio task."""
    with storage_scope(control.roots) as traffic:
        return await _JobRun(engine, control, traffic).complete(request.normalized())


async def _make_plan(_shared: None, request: JobRequest, _advance: Advance) -> Plan:
    return await request.plan()


class _JobRun:
    def __init__(self, engine: Engine, control: JobControl, traffic: Counter[str]) -> None:
        self._engine = engine
        self._control = control
        self._traffic = traffic
        self._publication: Publication | None = None

    @property
    def staging(self) -> Staging:
        if self._publication is None:
            raise RuntimeError("this plan has no destination")
        return self._publication.staging

    @property
    def workers(self) -> int:
        return self._engine.workers

    def warn(self, message: str) -> None:
        if message not in self._control.warnings:
            self._control.warnings.append(message)

    async def complete(self, request: JobRequest) -> dict[str, Any]:
        started = time.monotonic()
        planning = Phase("plan", "tasks", _make_plan, None, [Task("plan", 1, request)], False)
        (plan,) = await self.phase(planning)
        for warning in plan.warnings:
            self.warn(warning)
        result = await self._execute(plan)
        result["stats"] = {
            "seconds": round(time.monotonic() - started, 3),
            **{name: self._traffic[name] for name in ("bytes_read", "bytes_written", "requests")},
            "phases": self._control.phases,
        }
        return result

    async def _execute(self, plan: Plan) -> dict[str, Any]:
        if plan.destination is None:
            return await plan.execute(self)
        publication = self._publication = Publication(plan.destination)
        await publication.prepare()
        try:
            result = await plan.execute(self)
            with self._timed("commit"):
                if not await self._control.is_owner():
                    raise ShardmillError("another daemon has taken this job over")
                await publication.commit()
        except BaseException:
            if not self._control.keep_partial and await self._control.is_owner():
                await publication.discard()
            raise
        return result

    async def phase(self, phase: Phase[Shared, Payload, Result]) -> list[Result]:
        shared = SharedData(uuid.uuid4().hex, pickle.dumps((phase.work, phase.shared)))
        self._control.progress.begin(phase.name, phase.unit, sum(t.size for t in phase.tasks))
        largest_first = sorted(phase.tasks, key=lambda task: -task.size)
        with self._timed(phase.name):
            try:
                results = await map_bounded(
                    lambda task: self._run_task(shared, task), largest_first, self.workers
                )
            finally:
                self._engine.forget(shared)
        by_id = {task.id: result for task, result in zip(largest_first, results, strict=True)}
        return [by_id[task.id] for task in phase.tasks]

    async def _run_task(self, shared: SharedData, task: Task[Any]) -> Any:
        control = self._control
        call = Call(control.id, control.priority, control.roots, shared, pickle.dumps(task.payload))
        reported = 0

        def on_progress(units: int, counters: Mapping[str, int]) -> None:
            nonlocal reported
            units = min(units, task.size - reported)
            reported += units
            control.progress.advance(units, counters)

        for _ in range(MOST_ATTEMPTS):
            try:
                report = await self._engine.run(call, on_progress)
            except WorkerLostError as error:
                cause = error
                continue
            on_progress(task.size, {})
            self._traffic.update(report.traffic)
            return report.result
        raise ShardmillError(
            f"task {task.id} lost its worker {MOST_ATTEMPTS} times ({cause}); "
            "if memory ran out, use fewer --workers"
        )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._control.phases.append({"name": name, "seconds": round(time.monotonic() - started, 3)})
