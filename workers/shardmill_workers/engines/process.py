"""A pool of worker processes, in which a dead worker is replaced alone."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from typing import Self

from shardmill_workers.engines.base import (
    Call,
    Engine,
    OnProgress,
    Report,
    SharedData,
    WorkerLostError,
)
from shardmill_workers.engines.worker import HEADER, frame


class _WorkerHandle:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "shardmill_workers.engines.worker",
                    str(theirs.fileno()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._known: set[str] = set()

    async def connect(self) -> Self:
        self._reader, self._writer = await asyncio.open_connection(sock=self._channel)
        return self

    async def run(self, call: Call, on_progress: OnProgress) -> Report | Exception:
        shared = call.shared
        pickled = None if shared.key in self._known else shared.pickled
        self._known.add(shared.key)
        self._writer.write(frame(("run", shared.key, pickled, call.payload, call.roots)))
        try:
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                kind, *arguments = pickle.loads(await self._reader.readexactly(size))
                if kind == "done":
                    outcome: Report | Exception = arguments[0]
                    return outcome
                on_progress(*arguments)
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            raise WorkerLostError(f"worker {self.process.pid} died") from error

    def forget(self, key: str) -> None:
        if key in self._known:
            self._known.remove(key)
            self._writer.write(frame(("forget", key)))

    def kill(self) -> None:
        self._writer.close()
        self.process.kill()
        self.process.wait()


class ProcessEngine(Engine):
    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or len(os.sched_getaffinity(0))
        self._slots = asyncio.Semaphore(self.workers)
        self._all: set[_WorkerHandle] = set()
        self._idle: list[_WorkerHandle] = []

    async def __aenter__(self) -> Self:
        self._idle = [await self._start() for _ in range(self.workers)]
        return self

    async def __aexit__(self, *error: object) -> None:
        for worker in self._all:
            worker.kill()

    async def _start(self) -> _WorkerHandle:
        worker = await _WorkerHandle().connect()
        self._all.add(worker)
        return worker

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._start()
            try:
                outcome = await worker.run(call, on_progress)
            except BaseException:
                self._all.remove(worker)
                worker.kill()
                raise
            self._idle.append(worker)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget(self, shared: SharedData) -> None:
        for worker in self._all:
            worker.forget(shared.key)
