"""The watches that this daemon has. They take no running slot, and share one heartbeat."""

import asyncio
import time

from shardmill.jobs.chores import rest, surviving
from shardmill.jobs.leases import Leases
from shardmill.jobs.logs import log
from shardmill.jobs.service import JobService
from shardmill.jobs.watch_attempt import WatchAttempt
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.engines.base import Engine

_TICK_SECONDS = 1.0
_STOP_SECONDS = 3.0


class Watches:
    def __init__(
        self, leases: Leases, service: JobService, engine: Engine, roots: tuple[str, ...]
    ) -> None:
        self._leases, self._service, self._engine, self._roots = leases, service, engine, roots
        self._held: dict[WatchAttempt, asyncio.Task[None]] = {}
        self._renewed = time.monotonic()

    async def keep_forever(self) -> None:
        try:
            while True:
                with surviving("keeping the watches"):
                    await self._hear_of_changes()
                    while claim := await self._leases.claim():
                        attempt = WatchAttempt(claim, self._leases, self._service)
                        self._held[attempt] = asyncio.create_task(self._see_through(attempt))
                await rest(self._service.watch_news, min(_TICK_SECONDS, self._leases.seconds / 4))
        finally:
            for attempt in self._held:
                attempt.suspend()
            if self._held:
                await asyncio.wait(self._held.values(), timeout=_STOP_SECONDS)
            await cancel_and_wait(self._held.values())

    async def _hear_of_changes(self) -> None:
        if not (held := list(self._held)):
            return
        if time.monotonic() - self._renewed >= self._leases.seconds / 4:
            self._renewed = time.monotonic()
            await self._leases.renew_all([attempt.claim for attempt in held])
        cancelled = await self._leases.standing()
        for attempt in held:
            match cancelled.get((attempt.claim["id"], attempt.claim["attempts"])):
                case None:
                    attempt.suspend()
                case True:
                    attempt.cancel()

    async def _see_through(self, attempt: WatchAttempt) -> None:
        try:
            await attempt.run(self._engine, self._roots)
        except Exception:
            log.exception("the watch's end could not be stored; it goes on when its lease ends")
        finally:
            del self._held[attempt]
