"""Claims queued jobs and runs a bounded number of them at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from shardmill.jobs.attempt import Attempt
from shardmill.jobs.chores import rest, surviving
from shardmill.jobs.leases import SUSPECT_CRASHES, Leases
from shardmill.jobs.logs import log
from shardmill.jobs.long_polls import LongPolls
from shardmill.jobs.metrics import Metrics
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.engines.base import Engine

TURN_SECONDS = 3.0
"""How long a job runs before it counts as long, and may have to make way."""

_SAMPLE_SECONDS = 0.25
_STOP_SECONDS = 8.0
_CLEAN_UP_SLOTS = 4


class Scheduler:
    def __init__(
        self,
        leases: Leases,
        engine: Engine,
        roots: tuple[str, ...],
        slots: int,
        polls: LongPolls,
        metrics: Metrics,
    ) -> None:
        self._leases = leases
        self._engine = engine
        self._roots = roots
        self._slots = slots
        self._polls = polls
        self._metrics = metrics
        # Other daemons see progress, new jobs and cancels only through the database.
        self._tick_seconds = min(0.25 if leases.is_shared else 1.0, leases.seconds / 4)
        self._tasks: dict[Attempt, asyncio.Task[None]] = {}
        self._loops: list[asyncio.Task[None]] = []
        self._woken = asyncio.Event()
        self._stopping = False
        self._database_is_away = False
        self._spare_leases_until = 0.0
        self._outranked_since: float | None = None
        self.running: dict[str, Attempt] = {}
        metrics.running.set_function(lambda: len(self.running))
        metrics.workers.set_function(lambda: engine.workers)

    async def start(self) -> None:
        self._requeued(await self._leases.requeue_predecessors())
        self._loops = [
            asyncio.create_task(self._claim_until_stopped()),
            asyncio.create_task(self._repeat(self._keep_leases, self._tick_seconds)),
            asyncio.create_task(self._repeat(self._look_at_attempts, _SAMPLE_SECONDS)),
        ]

    async def stop(self) -> None:
        """Put the running jobs back in the queue. One that takes too long counts as a crash."""
        self._stopping = True
        self.wake()
        for attempt in self._tasks:
            attempt.suspend()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await asyncio.wait(self._loops[:1])  # a claim under way must not be dropped
                while self._tasks:
                    await asyncio.wait(self._tasks.values())
        await cancel_and_wait([*self._loops, *self._tasks.values()])

    def wake(self) -> None:
        self._woken.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            await self._survive(step)
            await asyncio.sleep(seconds)

    async def _survive(self, step: Callable[[], Awaitable[None]]) -> None:
        with surviving("the scheduler"):
            try:
                await step()
            except StoreUnavailableError as error:
                if not self._database_is_away:
                    log.error("%s", error)
                self._database_is_away = True

    async def _claim_until_stopped(self) -> None:
        while not self._stopping:
            await self._survive(self._fill_slots)
            await rest(self._woken, self._tick_seconds)

    async def _fill_slots(self) -> None:
        while not self._stopping and len(self._tasks) < self._slots + _CLEAN_UP_SLOTS:
            attempts = list(self._tasks)
            is_full = len(attempts) >= self._slots
            has_suspect = any(each.claim["crashes"] >= SUSPECT_CRASHES for each in attempts)
            claim = await self._leases.claim(
                # Long jobs never take the last slot from a job that may be small.
                new_first=0 < self._slots - 1 <= sum(map(_is_long, attempts)),
                suspects=not has_suspect,
                only_to_clean_up=is_full,
            )
            if claim is None and not is_full and has_suspect:
                claim = await self._leases.claim(only_to_clean_up=True)
            if claim is None:
                if is_full:
                    await self._make_way()
                return
            self._begin(Attempt(claim, self._leases, self._engine, self._roots))

    async def _make_way(self) -> None:
        """With every slot held for long, suspend the job that has the least to lose."""
        attempts, now = list(self._tasks), time.monotonic()
        outranked_since, self._outranked_since = self._outranked_since or now, None
        if not 2 <= self._slots == len(attempts) or any(
            each.is_stopping or now - each.began < TURN_SECONDS for each in attempts
        ):
            return
        last = min(attempts, key=lambda each: (each.claim["priority"], -each.began))
        if not await self._leases.is_outranked(last.claim["priority"]):
            return
        eta = last.progress.snapshot()["eta_seconds"]
        if eta is not None and now + eta < outranked_since + TURN_SECONDS:
            self._outranked_since = outranked_since  # it may end first, but gets only this long
        else:
            log.info("making way for a waiting job", extra={"job_id": last.claim["id"]})
            last.suspend()

    def _begin(self, attempt: Attempt) -> None:
        job_id = attempt.claim["id"]
        self.running[job_id] = attempt
        self._tasks[attempt] = asyncio.create_task(self._see_through(attempt))
        self._polls.notify(job_id)
        if self._stopping:
            attempt.suspend()

    async def _see_through(self, attempt: Attempt) -> None:
        job_id = attempt.claim["id"]
        try:
            if record := await attempt.run():
                seconds = max(time.time() - record["started_at"], 0)
                self._metrics.job_ended(record, seconds)
                if record["error"]:
                    log.warning("failed after %.1f s: %s", seconds, record["error"]["detail"])
                else:
                    log.info("%s after %.1f s", record["state"], seconds)
        except Exception:
            log.exception("the job's end could not be stored; it runs again when its lease ends")
        finally:
            del self._tasks[attempt]
            if self.running.get(job_id) is attempt:
                del self.running[job_id]
            self._polls.notify(job_id)
            self.wake()

    async def _look_at_attempts(self) -> None:
        for attempt in self._tasks:
            attempt.live.sample()
            # Another daemon may have the job by now. This check needs no database.
            if self._leases.is_shared and time.monotonic() - attempt.renewed > self._leases.seconds:
                attempt.suspend()

    async def _keep_leases(self) -> None:
        for attempt in list(self._tasks):
            await attempt.heartbeat()
        if self._database_is_away:
            await self._leases.is_outranked(0)  # raises while it still is
            log.info("the job database is back")
            self._database_is_away = False
            # No daemon could renew a lease meanwhile; give them the time to.
            self._spare_leases_until = time.monotonic() + self._leases.seconds
        if time.monotonic() >= self._spare_leases_until:
            self._requeued(await self._leases.requeue_expired(list(self.running)))

    def _requeued(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            log.warning("its daemon died or stalled; back in the queue", extra={"job_id": job_id})
            self._metrics.interrupted.inc()
            self.wake()


def _is_long(attempt: Attempt) -> bool:
    return attempt.claim["attempts"] > 1 or time.monotonic() - attempt.began >= TURN_SECONDS
