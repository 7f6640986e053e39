"""Shares a number of workers among jobs."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

PATIENCE_SECONDS = 0.25


@dataclass
class _Job:
    priority: int
    waiting: deque[asyncio.Future[bool]] = field(default_factory=deque)
    running: int = 0
    served_at: float = field(default_factory=time.monotonic)
    is_guest: bool = False
    """Whether its last slot was a spare one, so that the next need not be waited for."""


class FairSlots:
    """A free slot goes to the job of highest priority, and then to the one that holds fewest.

    Tasks are never interrupted. So that long ones cannot shut a job out, a job that holds no slot
    and has waited a moment gets one of `spares` more.
    """

    def __init__(self, size: int, spares: int = 0) -> None:
        self._limits = {False: size, True: spares}
        self._taken: Counter[bool] = Counter()
        self._jobs: dict[str, _Job] = {}
        self._timer: asyncio.TimerHandle | None = None

    def resize(self, size: int) -> None:
        self._limits[False] = size
        if self._jobs:
            self._hand_out()

    @asynccontextmanager
    async def held(self, job_id: str, priority: int) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        job = self._jobs.setdefault(job_id, _Job(priority))
        if not job.waiting and not job.running:
            job.served_at = time.monotonic()
        granted: asyncio.Future[bool] = loop.create_future()
        job.priority = priority
        job.waiting.append(granted)
        self._hand_out()
        try:
            await granted
            yield
        finally:
            if granted.done() and not granted.cancelled():
                self._taken[granted.result()] -= 1
                job.running -= 1
                job.served_at = time.monotonic()
            elif granted in job.waiting:
                job.waiting.remove(granted)
            loop.call_soon(self._hand_out)  # once this job has asked for its next task's slot

    def _hand_out(self) -> None:
        now = time.monotonic()
        for is_spare in (False, True):
            while self._taken[is_spare] < self._limits[is_spare]:
                if (job := self._next(now, is_spare)) is None:
                    break
                if not (granted := job.waiting.popleft()).cancelled():
                    granted.set_result(is_spare)
                    self._taken[is_spare] += 1
                    job.running, job.served_at, job.is_guest = job.running + 1, now, is_spare
        self._jobs = {
            job_id: job
            for job_id, job in self._jobs.items()
            if job.waiting or job.running or now - job.served_at < PATIENCE_SECONDS
        }
        if self._timer is None and any(j.waiting and not j.running for j in self._jobs.values()):
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS / 4, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._hand_out()

    def _next(self, now: float, is_spare: bool) -> _Job | None:
        def is_shut_out(job: _Job) -> bool:
            return not job.running and (job.is_guest or now - job.served_at >= PATIENCE_SECONDS)

        jobs = (j for j in self._jobs.values() if j.waiting and (not is_spare or is_shut_out(j)))
        return min(jobs, key=lambda job: (-job.priority, job.running, job.served_at), default=None)
