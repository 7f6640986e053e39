"""One daemon's turn at one watch, whose conversions it queues as ordinary jobs."""

import asyncio
from contextlib import suppress

from shardmill.jobs.attempt import insist, reported_failure
from shardmill.jobs.job_view import STORAGE_ERROR, Record, not_started, plain
from shardmill.jobs.leases import Leases
from shardmill.jobs.logs import current_job, log
from shardmill.jobs.refusals import BusyError, ConflictError, NoSuchJobError
from shardmill.jobs.secrets import redact
from shardmill.jobs.service import JobService, has_finished
from shardmill.jobs.submission import Submission, load_request
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.engines.base import Engine
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.watch.host import Outcome, TryLaterError
from shardmill_workers.watch.ledger import Ledger, Step
from shardmill_workers.watch.request import WatchRequest


class _TakenOverError(Exception):
    """No `ShardmillError`, which a watch would report and outlive."""


class WatchAttempt:
    def __init__(self, claim: Record, leases: Leases, service: JobService) -> None:
        self.claim, self._leases, self._service = claim, leases, service
        self._work: asyncio.Task[None] | None = None
        self._is_stopping = bool(claim["cancel_requested"])
        self._warnings: list[str] = claim["warnings"]

    def cancel(self) -> None:
        self.claim["cancel_requested"] = True
        self.suspend()

    def suspend(self) -> None:
        if not self._is_stopping and self._work is not None:
            self._work.cancel()
        self._is_stopping = True

    async def run(self, engine: Engine, roots: tuple[str, ...]) -> None:
        claim, leases = self.claim, self._leases
        current_job.set(claim["id"])
        log.info("started watch, attempt %d", claim["attempts"])
        try:
            if not await self._follow(engine, roots):
                if await insist(lambda: leases.release(claim, seconds_running=leases.time_run)):
                    log.info("back in the queue, to be resumed")
                return
            ending: Record = {"state": "cancelled"}
        except _TakenOverError:
            log.warning("the lease was lost; another daemon has taken the watch over")
            return
        except Exception as error:
            ending = reported_failure(error)
        if await insist(lambda: leases.finish(claim, seconds_running=leases.time_run, **ending)):
            log.info("%s", ending["state"])
            self._service.metrics.job_ended({**claim, **ending}, None)

    async def _follow(self, engine: Engine, roots: tuple[str, ...]) -> bool:
        """Return whether it was cancelled, and not only suspended."""
        from shardmill_workers.watch.follower import Follower  # and every framework with it

        claim, request = self.claim, load_request(self.claim["request"])
        assert isinstance(request, WatchRequest)
        ledger = Ledger.restored(claim["watch_state"])
        control = JobControl(id=claim["id"], priority=claim["priority"], roots=roots)
        follower = Follower(request, self, engine, control, ledger)
        if not self._is_stopping:
            self._work = asyncio.create_task(follower.follow())
            try:
                await asyncio.wait([self._work])
            finally:
                self.suspend()
            if not self._work.cancelled():
                self._work.result()
        if claim["cancel_requested"]:
            await follower.end_with(await self._cancel_job(ledger.current))
        return bool(claim["cancel_requested"])

    async def submit(self, request: ConvertRequest, key: str) -> str:
        claim = self.claim
        submission = Submission(request, claim["priority"], claim["labels"])
        try:
            job, _ = await insist(lambda: self._service.submit(submission, key, claim["id"]))
        except (BusyError, ConflictError) as refusal:
            raise TryLaterError(str(refusal)) from None
        return str(job["id"])

    async def outcome(self, job: str, seconds: float) -> Outcome | None:
        service = self._service
        try:
            try:
                record = await insist(lambda: service.wait(job, has_finished, seconds))
            except BusyError:
                record = await insist(lambda: service.get(job))
            if seconds and not has_finished(record):
                await asyncio.sleep(min(seconds, 0.2))  # a wait that is refused returns at once
        except NoSuchJobError:
            return None
        error = record["error"] or {}
        return Outcome(record["state"], error.get("detail"), error.get("type") == STORAGE_ERROR)

    async def _cancel_job(self, step: Step | None) -> Outcome | None:
        key = step and step.order and step.order["key"]
        if not key or not (job := await insist(lambda: self._service.store.id_of_key(key))):
            return None
        with suppress(ConflictError, NoSuchJobError):
            await insist(lambda: self._service.cancel(job))
        return await self.outcome(job, 0)

    async def store(self, ledger: Ledger) -> None:
        warnings = plain([redact(warning) for warning in ledger.warnings()])
        for warning in warnings:
            if warning not in self._warnings:
                log.warning("%s", warning)
        self._warnings = warnings
        progress = {"phase": "watch", "unit": "steps", "done": ledger.converted, "total": 0}
        shown = [{**s, "detail": s["detail"] and redact(s["detail"])} for s in ledger.shown()]
        columns = {
            "watch_state": ledger.stored(),
            "watch_steps": plain(shown),
            "warnings": warnings,
            "progress": {**not_started()["progress"], **progress, "counters": ledger.counts()},
            "seconds_running": self._leases.time_run,
        }
        if await insist(lambda: self._leases.renew(self.claim, **columns)) is None:
            raise _TakenOverError

    def is_in_use(self, number: int) -> bool:
        return False
