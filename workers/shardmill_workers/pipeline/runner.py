"""Takes one request through plan, tasks and commit."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from shardmill_workers import storage
from shardmill_workers.concurrency import uninterrupted
from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.commit import Publication, claimed, unclaimed
from shardmill_workers.pipeline.control import JobControl, JobResult
from shardmill_workers.pipeline.lease import TakenError, TakenOverError
from shardmill_workers.pipeline.leftovers import find_areas
from shardmill_workers.pipeline.phases import PhaseRunner
from shardmill_workers.pipeline.plan import Advance, Destination, Phase, Plan, Task
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.storage import locations
from shardmill_workers.storage.guard import guarding_writes
from shardmill_workers.storage.scope import on_several_machines, storage_scope

__all__ = ["JobControl", "JobResult", "discard_job", "run_job"]

T = TypeVar("T")

_COMMIT_GRACE_SECONDS = 1.0


async def run_job(request: JobRequest, engine: Engine, control: JobControl) -> JobResult:
    """Return the job's result, or raise `ShardmillError`.

    Cancel it as any asyncio task. Once the commit has begun that is too late, and it returns.
    """
    with storage_scope(control.roots) as traffic, on_several_machines(engine.spans_machines):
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


async def _make_plan(spans_machines: bool, request: JobRequest, _advance: Advance) -> Plan:
    with on_several_machines(spans_machines):
        return await request.plan()


class _JobRun:
    def __init__(
        self, request: JobRequest, engine: Engine, control: JobControl, traffic: Counter[str]
    ) -> None:
        self._request, self._engine, self._control = request, engine, control
        self._traffic = traffic
        self._phases = PhaseRunner(engine, control, traffic)
        self._started = time.monotonic()
        self.committed: JobResult | None = None

    async def complete(self) -> JobResult:
        if self._request.is_dry_run:
            return self._with_stats(await self._preview(await self._plan()))
        is_taken_up = self._control.attempt > 1
        try:
            if is_taken_up and (result := await self._finish_earlier_commit()):
                return result
            while (plan := await self._plan_on_settled_ground()).destination is not None:
                await self._require_owner()
                async with claimed(plan.destination, self._control) as publication:
                    is_own = publication.has_plan_or_job(plan.fingerprint)
                    if is_own or not await self._to_the_end(publication.finish_other_commit()):
                        return await self._produce(plan, publication)
                    publication.end()  # the plan saw half of another job's commit
            result = self._with_stats(await plan.execute(self._phases))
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
        tasks = [Task("plan", 1, self._request)]
        planning = Phase("plan", "tasks", _make_plan, self._engine.spans_machines, tasks, False)
        (plan,) = await self._phases.phase(planning)
        for warning in plan.warnings:
            self._control.warn(warning)
        return plan

    async def _plan_on_settled_ground(self) -> Plan:
        """A commit that a crash has interrupted can make a planner refuse the destination."""
        try:
            return await self._plan()
        except ShardmillError:
            is_settled = False
            output = self._request.output_location()
            with suppress(ShardmillError):
                for destination, area in await find_areas(output, None) if output else ():
                    async with claimed(destination, self._control, area) as publication:
                        if await self._to_the_end(publication.finish_other_commit()):
                            is_settled = True
                        elif not publication.belongs_to_job():
                            self._control.warn(
                                f"{area} holds the unfinished work of an earlier job; "
                                "delete it, unless that job is to be resumed"
                            )
            if not is_settled:
                raise
        return await self._plan()

    async def _preview(self, plan: Plan) -> JobResult:
        writes: list[str] = []
        removes: list[str] = []
        if (destination := plan.destination) is not None:
            doomed = await (await unclaimed(destination, self._control)).preview(plan.fingerprint)
            writes = [locations.join(destination.folder, name) for name in destination.writes]
            writes += [pointer.location for pointer in destination.pointers]
            removes = [locations.join(destination.folder, name) for name in sorted(doomed)]
        return {"dry_run": True, "writes": writes, "removes": removes, **plan.forecast()}

    async def _produce(self, plan: Plan, publication: Publication) -> JobResult:
        try:
            # Asked again: a successor may have come and gone just before the lease was taken.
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
            self._control.warn(f"the job's work folder was kept: {failure}")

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
            is_own = publication.has_plan_or_job(fingerprint)
            if not is_own or (record := await publication.finish_commit()) is None:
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
                asyncio.get_running_loop().call_later(_COMMIT_GRACE_SECONDS, future.cancel)
                await uninterrupted(asyncio.gather(future, return_exceptions=True))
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
                async with claimed(destination, self._control, area) as publication:
                    if result := await self._roll_forward(publication, ""):
                        return result
        return None

    async def discard_leftovers(self) -> None:
        for destination, area in await self._leftovers():
            with suppress(TakenError, TakenOverError):
                async with claimed(destination, self._control, area) as publication:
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
