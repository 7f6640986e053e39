"""Takes one request through plan, tasks and commit."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, uninterrupted
from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.claim import TakenError, TakenOverError
from shardmill_workers.pipeline.commit import Owner, Publication, claimed, find_areas
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.phases import PhaseRunner
from shardmill_workers.pipeline.plan import Advance, Destination, Phase, Plan, Task
from shardmill_workers.pipeline.progress import Progress
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.storage import locations
from shardmill_workers.storage.guard import guarding_writes
from shardmill_workers.storage.scope import storage_scope

T = TypeVar("T")
JobResult = dict[str, Any]


async def _always_owner() -> bool:
    return True


async def _tell_nobody(_result: JobResult) -> None:
    pass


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
    attempt: int = 1
    """Grows each time that the job is taken up again. A later attempt displaces an earlier one."""
    on_committed: Callable[[JobResult], Awaitable[None]] = _tell_nobody
    """Must store the result: it is called once the output is whole, just before the last trace
    from which another attempt could tell that. `discard_job` removes that trace after a crash."""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


async def run_job(request: JobRequest, engine: Engine, control: JobControl) -> JobResult:
    """Return the job's result, or raise `ShardmillError`.

    Cancel it as any asyncio task. Once the commit has begun that is too late, and it returns.
    """
    with storage_scope(control.roots) as traffic:
        job = _JobRun(request.normalized(), engine, control, traffic)
        try:
            return await job.complete()
        except asyncio.CancelledError:
            if job.committed is None:
                raise
            return job.committed


async def discard_job(request: JobRequest, engine: Engine, control: JobControl) -> None:
    """Remove what this job's earlier attempts left, without planning. A whole output stays."""
    with storage_scope(control.roots) as traffic:
        await _JobRun(request.normalized(), engine, control, traffic).discard_leftovers()


async def _make_plan(_shared: None, request: JobRequest, _advance: Advance) -> Plan:
    return await request.plan()


class _JobRun:
    def __init__(
        self, request: JobRequest, engine: Engine, control: JobControl, traffic: Counter[str]
    ) -> None:
        self._request, self._engine, self._control = request, engine, control
        self._traffic = traffic
        self._owner = Owner(control.id, control.attempt, control.warn)
        self._phases = PhaseRunner(engine, control, traffic)
        self._started = time.monotonic()
        self.committed: JobResult | None = None

    async def complete(self) -> JobResult:
        is_taken_up = self._control.attempt > 1
        try:
            if is_taken_up and (result := await self._finish_earlier_commit()):
                return result
            plan = await self._plan()
            if plan.destination is None:
                result = self._with_stats(await plan.execute(self._phases))
            else:
                await self._require_owner()
                async with claimed(plan.destination, self._owner) as publication:
                    return await self._produce(plan, publication)
        except BaseException:
            if is_taken_up and self.committed is None and not self._control.keep_partial:
                with suppress(ShardmillError):
                    await uninterrupted(self.discard_leftovers())
            raise
        if is_taken_up:
            await self.discard_leftovers()
        return result

    async def _plan(self) -> Plan:
        if self._engine.spans_machines:
            named = (location for _, location in self._request.named_locations())
            self._phases.landmarks = tuple(path for path in named if not locations.is_url(path))
        planning = Phase("plan", "tasks", _make_plan, None, [Task("plan", 1, self._request)], False)
        (plan,) = await self._phases.phase(planning)
        for warning in plan.warnings:
            self._control.warn(warning)
        return plan

    async def _produce(self, plan: Plan, publication: Publication) -> JobResult:
        try:
            # Asked again: a successor may have come and gone just before the claim was made.
            await self._require_owner()
            if result := await self._roll_forward(publication, plan.fingerprint):
                return result
            await publication.prepare(
                plan.fingerprint, on_one_machine=not self._engine.spans_machines
            )
            if self._engine.spans_machines:
                witness = publication.staging.scratch(f"witness-{uuid.uuid4().hex}")
                await storage.write_file(witness, b"")
                self._phases.landmarks += (witness,)
            with guarding_writes(self._phases.attach(publication)):
                result = await plan.execute(self._phases)
            await self._require_owner()
            return await self._to_the_end(self._commit(publication, result))
        except BaseException as error:
            is_resumable = self._control.keep_partial and plan.fingerprint
            if publication.has_begun and self.committed is None and not is_resumable:
                await uninterrupted(self._give_up(publication, error))
            raise

    async def _give_up(self, publication: Publication, error: BaseException) -> None:
        if not await self._control.is_owner():
            return
        try:
            await publication.discard()
        except TakenOverError as taken:
            if isinstance(error, ShardmillError):
                raise taken from error  # the true cause of whatever failed
        except ShardmillError as failure:
            self._control.warn(f"what the job wrote was not all removed: {failure}")

    async def _commit(self, publication: Publication, result: JobResult) -> JobResult:
        record = {"result": self._with_stats(result), "warnings": self._control.warnings}
        with self._phases.timed("commit"):
            await publication.commit(self._phases.written, record)
        return await self._report(publication, self._with_stats(result))

    async def _report(self, publication: Publication, result: JobResult) -> JobResult:
        publication.has_begun = False  # whatever fails now, the record must stay
        await self._require_owner()
        await self._control.on_committed(result)
        self.committed = result
        publication.end()
        return result

    async def _roll_forward(self, publication: Publication, fingerprint: str) -> JobResult | None:
        async def finish() -> JobResult | None:
            record: Document | None = await publication.finish_commit(fingerprint)
            if record is None:
                return None
            for warning in record["warnings"]:
                self._control.warn(warning)
            return await self._report(publication, record["result"])

        return await self._to_the_end(finish())

    async def _to_the_end(self, commit: Awaitable[T]) -> T:
        """Only a stop that leaves the job resumable interrupts a commit."""
        future = asyncio.ensure_future(commit)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            if self._control.keep_partial:
                await uninterrupted(asyncio.wait([future], timeout=1))
                await cancel_and_wait([future])
            else:
                await uninterrupted(future)
            raise

    async def _require_owner(self) -> None:
        if not await self._control.is_owner():
            raise TakenOverError("another daemon has taken this job over")

    async def _leftovers(self) -> list[tuple[Destination, str]]:
        output = self._request.output_location()
        if output is None or not await self._control.is_owner():
            return []
        return await find_areas(output, self._control.id)

    async def _finish_earlier_commit(self) -> JobResult | None:
        """Before planning, which could now fail, or find that there is nothing to do."""
        for destination, area in await self._leftovers():
            if destination.owns != ():
                async with claimed(destination, self._owner, area) as publication:
                    if result := await self._roll_forward(publication, ""):
                        return result
        return None

    async def discard_leftovers(self) -> None:
        for destination, area in await self._leftovers():
            with suppress(TakenError, TakenOverError):
                async with claimed(destination, self._owner, area) as publication:
                    if publication.belongs_to_job():
                        await publication.discard()

    def _with_stats(self, result: JobResult) -> JobResult:
        moved = ("bytes_read", "bytes_written", "requests")
        stats = {
            "seconds": round(time.monotonic() - self._started, 3),
            **{name: self._traffic[name] for name in moved},
            "tasks": self._phases.task_count,
            "skipped_tasks": self._phases.skipped_count,
            "phases": list(self._control.phases),
        }
        return {**result, "stats": stats}
