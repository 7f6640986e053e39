"""A pool of worker processes, in which a dead worker is replaced alone."""

import asyncio
import os
import time
from contextlib import suppress
from typing import Self

from shardmill_workers.engines.base import Call, Engine, OnProgress, Report, SharedData
from shardmill_workers.engines.launch import is_fit_to_fork
from shardmill_workers.engines.limits import WORKER_BYTES, default_workers, usable_memory
from shardmill_workers.engines.slots import FairSlots
from shardmill_workers.engines.worker_handle import NeverStartedError, WorkerHandle
from shardmill_workers.errors import ShardmillError, UsageError

MOST_SPARE_WORKERS = 4
SPARE_IDLE_SECONDS = 5.0
_UPKEEP_SECONDS = 0.5


class ProcessEngine(Engine):
    """Workers are forked while this process is small and has one thread, and otherwise spawned.

    With `fork`, they are always forked, and so see objects that cannot be pickled. The thread
    that enters the engine must live until it leaves: the kernel ends the workers with it.
    `niceness` lowers their share of the CPU, so that a server still answers quickly.
    """

    def __init__(
        self, workers: int | None = None, *, fork: bool = False, niceness: int = 0
    ) -> None:
        if workers is not None and workers < 1:
            raise UsageError("--workers must be at least 1", "workers")
        self.workers = workers or default_workers()
        room = usable_memory() // WORKER_BYTES - self.workers
        self._slots = FairSlots(self.workers, min(max(room, 1), MOST_SPARE_WORKERS))
        self._always_forks, self._niceness = fork, niceness
        self._all: set[WorkerHandle] = set()
        self._idle: list[WorkerHandle] = []
        self._upkeep: asyncio.TimerHandle | None = None
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._is_open = True
        try:
            self._fill()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        self._is_open = False
        if self._upkeep is not None:
            self._upkeep.cancel()
        self._upkeep = None
        for worker in self._all:
            worker.kill()
        if self._all:
            await asyncio.wait([worker.ended for worker in self._all], timeout=2)

    def _living(self) -> int:
        return sum(worker.is_alive for worker in self._all)

    def _fill(self) -> None:
        for _ in range(self.workers - self._living()):
            self._idle.insert(0, self._start())

    def _start(self) -> WorkerHandle:
        try:
            worker = WorkerHandle(self._on_death, fork=self._always_forks or is_fit_to_fork())
        except OSError as error:
            raise ShardmillError(
                f"cannot start a worker: {error.strerror}; use fewer --workers, or raise ulimit"
            ) from error
        if self._niceness:
            with suppress(OSError):
                own = os.getpriority(os.PRIO_PROCESS, 0)
                os.setpriority(os.PRIO_PROCESS, worker.pid, own + self._niceness)
        self._all.add(worker)
        worker.ended.add_done_callback(lambda _: self._all.discard(worker))
        return worker

    def _on_death(self, worker: WorkerHandle) -> None:
        if worker in self._idle:
            self._idle.remove(worker)
        self._plan_upkeep()

    def _plan_upkeep(self) -> None:
        # After a pause, so that workers which cannot start do not make a busy loop.
        if self._is_open and self._upkeep is None:
            self._upkeep = asyncio.get_running_loop().call_later(_UPKEEP_SECONDS, self._keep_up)

    def _keep_up(self) -> None:
        self._upkeep = None
        with suppress(ShardmillError):  # a task that needs the worker will report it
            self._fill()
        while self._living() > self.workers and self._idle:
            if time.monotonic() - self._idle[0].idle_since < SPARE_IDLE_SECONDS:
                self._plan_upkeep()
                break
            self._idle.pop(0).kill()

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        async with self._slots.held(call.job_id, call.priority):
            outcome = await self._run_on_any(call, on_progress)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _run_on_any(self, call: Call, on_progress: OnProgress) -> Report | Exception:
        while True:
            if not self._is_open:
                raise RuntimeError("the engine is not running")
            is_new = not self._idle
            worker = self._start() if is_new else self._idle.pop()
            try:
                outcome = await worker.run(call, on_progress)
            finally:
                if worker.is_alive:
                    self._idle.append(worker)
                if len(self._all) > self.workers:
                    self._plan_upkeep()
            # Having died while idle is not the task's doing, and costs it no attempt.
            if is_new or not isinstance(outcome, NeverStartedError):
                return outcome

    def forget(self, shared: SharedData) -> None:
        for worker in self._all:
            worker.forget(shared.key)
