"""The parent's side of one worker process."""

import asyncio
import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from shardmill_workers.concurrency import uninterrupted
from shardmill_workers.engines.base import (
    Call,
    OnProgress,
    Report,
    TaskCrashedError,
    WorkerLostError,
)
from shardmill_workers.engines.launch import launch
from shardmill_workers.engines.wire import frame, next_pickle

GRACE_SECONDS = 0.7
_LONGEST_DYING_SECONDS = 10.0


class NeverStartedError(WorkerLostError):
    """The worker was dead before it got the task."""


class WorkerHandle:
    def __init__(self, on_death: Callable[["WorkerHandle"], None], *, fork: bool) -> None:
        self.pid, self._channel = launch(fork=fork)
        self.is_alive = True
        self.idle_since = time.monotonic()
        self._on_death = on_death
        self._known: set[str] = set()
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._outcome: asyncio.Future[Report | Exception] | None = None
        self._on_progress: OnProgress | None = None
        self._has_started_task = self._is_reaped = False
        self.ended = asyncio.ensure_future(self._attend())
        """Done once the process is gone."""

    async def _attend(self) -> None:
        try:
            reader, self._writer = await asyncio.open_connection(sock=self._channel, limit=1 << 20)
            while self._unsent:
                self._writer.write(self._unsent.pop(0))
            while True:
                self._receive(await next_pickle(reader))
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            self.kill()
            if self._writer is None:
                self._channel.close()
            else:
                self._writer.transport.abort()
            self._on_death(self)
            kind = WorkerLostError if self._has_started_task else NeverStartedError
            self._settle(kind(f"worker {self.pid} {await self._reap()}"))

    def _receive(self, message: bytes) -> None:
        try:
            kind, *arguments = pickle.loads(message)
        except Exception as error:
            kind, arguments = "done", [TaskCrashedError(f"cannot read a task's result: {error!r}")]
        if kind == "started":
            self._has_started_task = True
        elif kind == "done":
            self._settle(arguments[0])
        elif self._on_progress is not None:
            self._on_progress(*arguments)

    def _settle(self, outcome: Report | Exception) -> None:
        if self._outcome is not None and not self._outcome.done():
            self._outcome.set_result(outcome)

    async def _reap(self) -> str:
        """Return how the process ended. Until it has, it may still be writing."""
        deadline, pause = time.monotonic() + _LONGEST_DYING_SECONDS, 0.001
        while time.monotonic() < deadline:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # the program ignores SIGCHLD, or reaps for itself
                pid, status = self.pid, 0
            if pid:
                self._is_reaped = True
                code = os.waitstatus_to_exitcode(status)
                return f"ended with status {code}" if code >= 0 else f"got signal {-code}"
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.1)
        return "is stuck in the kernel"

    def _send(self, *message: object) -> None:
        if self._writer is None:
            self._unsent.append(frame(message))
        elif not self._writer.is_closing():
            self._writer.write(frame(message))

    async def run(self, call: Call, on_progress: OnProgress) -> Report | Exception:
        shared = call.shared
        pickled = None if shared.key in self._known else shared.pickled
        self._known.add(shared.key)
        outcome: asyncio.Future[Report | Exception] = asyncio.get_running_loop().create_future()
        self._outcome = outcome
        self._on_progress, self._has_started_task = on_progress, False
        self._send("run", shared.key, pickled, call.payload, call.roots)
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            await uninterrupted(self._stop_task(outcome))
            raise
        finally:
            self._outcome = self._on_progress = None
            self.idle_since = time.monotonic()

    async def _stop_task(self, outcome: asyncio.Future[Report | Exception]) -> None:
        """Let the task abort its uploads. Only ending the process is sure to stop its threads."""
        self._send("cancel")
        await asyncio.wait([outcome], timeout=GRACE_SECONDS)
        if not (outcome.done() and isinstance(outcome.result(), Report)):
            self.kill()
            await asyncio.wait([self.ended], timeout=_LONGEST_DYING_SECONDS)

    def forget(self, key: str) -> None:
        if key in self._known:
            self._known.remove(key)
            self._send("forget", key)

    def kill(self) -> None:
        self.is_alive = False
        if not self._is_reaped:  # afterwards the pid may be another process's
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
