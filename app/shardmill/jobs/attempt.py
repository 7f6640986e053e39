"""One daemon's turn at one job, from its claim to the record of how it ended."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shardmill.jobs.job_view import TRAFFIC_COLUMNS, LiveFields, Record, failure, job_error, plain
from shardmill.jobs.leases import MOST_CRASHES, Leases
from shardmill.jobs.logs import current_job, log
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill.jobs.secrets import redact
from shardmill.jobs.submission import load_request
from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline import runner
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.retrying import retried

T = TypeVar("T")

_DATABASE_RETRY_SECONDS = 0.5
_LEAST_HEADWAY = 0.01
_CRASHED = (
    f"the daemon died {MOST_CRASHES} times while it ran this job, which got no further; see its "
    "log, and if memory ran out, give it more or fewer --workers; then retry the job"
)
_DAMAGED = "the job's stored request is damaged; delete the job, and submit it again"


class Attempt:
    def __init__(
        self, claim: Record, leases: Leases, engine: Engine, roots: tuple[str, ...]
    ) -> None:
        self.claim = claim
        self.began = self.renewed = time.monotonic()
        self._leases = leases
        self._engine = engine
        self._control = JobControl(
            id=claim["id"], priority=claim["priority"], roots=roots, is_owner=self._confirm
        )
        self._control.attempt, self._control.asked_at = claim["attempts"], claim["created_at"]
        self._control.on_committed = self._on_committed
        self.progress = self._control.progress
        samples = claim["throughput"]
        earlier = max([claim["seconds_running"], *(sample["seconds"] for sample in samples)])
        self.live = LiveFields(self._control, time.time() - earlier, samples)
        self._work: asyncio.Task[dict[str, Any]] | None = None
        self._has_run = False
        self.is_stopping = False

    def record(self) -> Record:
        return {**self.claim, **self._columns()}

    def _columns(self) -> Record:
        # An attempt that only cleans up leaves the progress as the last one saved it.
        if not self._has_run:
            return {}
        columns = self.live.read()
        moved = self._control.traffic
        columns |= {name: self.claim[name] + moved[name] for name in TRAFFIC_COLUMNS}
        return {**columns, "warnings": list(map(redact, columns["warnings"]))}

    def cancel(self) -> None:
        self.claim["cancel_requested"] = True
        self._stop(keep_partial=False)

    def suspend(self) -> None:
        """Stop, and put the job back in the queue with its finished tasks kept."""
        self._stop(keep_partial=True)

    def _stop(self, keep_partial: bool) -> None:
        # Once only: a second cancellation would interrupt the job's clean-up.
        if not self.is_stopping:
            self.is_stopping = True
            self._control.keep_partial = keep_partial
            if self._work is not None:
                self._work.cancel()

    async def heartbeat(self) -> None:
        """Save the progress, renew the lease, and learn of a cancel or a takeover."""
        columns, asked = self._columns(), time.monotonic()
        progress = self.progress
        reached = len(self._control.phases) + min(progress.done / max(progress.total, 1), 1)
        if reached > self.claim["furthest"] + _LEAST_HEADWAY:
            self.claim.update(furthest=reached, crashes=0)
            columns.update(furthest=reached, crashes=0)
        answer = await self._leases.renew(self.claim, **columns)
        if answer is None:
            self.suspend()
            return
        self.renewed = asked
        if answer["cancel_requested"]:
            self.cancel()

    async def run(self) -> Record | None:
        """Return the finished job, or None if it is back in the queue or another daemon's."""
        current_job.set(self.claim["id"])
        log.info("started %s, attempt %d", self.claim["kind"], self.claim["attempts"])
        ending = await self._work_to_an_end()
        columns = self._columns()
        if ending is None:
            if await insist(lambda: self._leases.release(self.claim, **columns)):
                log.info("back in the queue, to be resumed")
                return None
        elif await insist(lambda: self._leases.finish(self.claim, **columns, **ending)):
            return {**self.record(), **ending}
        log.warning("the lease was lost; another daemon has taken the job over")
        return None

    async def _work_to_an_end(self) -> Record | None:
        claim = self.claim
        ending: Record | None
        if claim["result"] is not None:  # its daemon died just after the commit
            ending = {"state": "succeeded"}
        elif claim["cancel_requested"]:
            ending = {"state": "cancelled"}
        elif claim["crashes"] >= MOST_CRASHES:
            ending = {"state": "failed", "error": job_error("daemon-crashed", _CRASHED)}
        elif "request" in claim.get("damaged", ()):
            return {"state": "failed", "error": job_error("damaged-file", _DAMAGED)}
        elif self.is_stopping:
            return None
        else:
            ending = await self._run_job()
            if ending is None or ending["state"] == "succeeded" or claim["attempts"] == 1:
                return ending
        if claim["crashes"] <= MOST_CRASHES:  # or else it is the clean-up that kills the daemon
            await self._discard_earlier_attempts()
        return ending

    async def _run_job(self) -> Record | None:
        self._has_run = True
        try:
            request = load_request(self.claim["request"])
            self._work = asyncio.create_task(runner.run_job(request, self._engine, self._control))
            await asyncio.wait([self._work])
            if not self._work.cancelled():
                return {"state": "succeeded", "result": plain(self._work.result())}
            ending: Record = {"state": "cancelled"}
        except Exception as error:
            ending = reported_failure(error)
        if self.claim["result"] is not None:  # stopped too late: the output is committed
            return {"state": "succeeded"}
        return None if self._control.keep_partial else ending

    async def _discard_earlier_attempts(self) -> None:
        try:
            request = load_request(self.claim["request"])
            await runner.discard_job(request, self._engine, self._control)
        except Exception as error:
            expected = isinstance(error, ShardmillError)
            cause = redact(str(error))
            log.warning("its partial output could not be removed: %s", cause, exc_info=not expected)

    async def _on_committed(self, result: dict[str, Any]) -> None:
        stored = plain(result)
        if not await self._confirm(result=stored, **self._columns()):
            raise ShardmillError("another daemon has taken this job over")
        self.claim["result"] = stored

    async def _confirm(self, **columns: Any) -> bool:
        """Renew the lease, waiting for a database that is away until the job is suspended."""

        async def renew() -> bool:
            try:
                return await asyncio.shield(self._leases.renew(self.claim, **columns)) is not None
            except StoreUnavailableError:
                if self._control.keep_partial:
                    return False
                raise

        if not (is_ours := await insist(renew)):
            self._control.keep_partial = True  # what is there now belongs to the next owner
        return is_ours


def reported_failure(error: Exception) -> Record:
    ending = failure(error)
    if not isinstance(error, ShardmillError):
        log.error("the job crashed", exc_info=error)
        ending["error"]["detail"] += "; the daemon's log has the traceback"
    ending["error"]["detail"] = redact(ending["error"]["detail"])
    return ending


async def insist(write: Callable[[], Awaitable[T]]) -> T:
    return await retried(write, math.inf, StoreUnavailableError, _DATABASE_RETRY_SECONDS)
