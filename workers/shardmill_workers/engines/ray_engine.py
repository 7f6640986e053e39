"""Runs tasks on a Ray cluster, through a driver process (`ray_driver`) that it can replace."""

import asyncio
import importlib.util
import itertools
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from shardmill_workers.concurrency import uninterrupted
from shardmill_workers.engines.base import (
    Call,
    Engine,
    OnProgress,
    Report,
    SharedData,
    WorkerLostError,
)
from shardmill_workers.engines.limits import default_workers
from shardmill_workers.engines.ray_cluster import cannot_join, split_address
from shardmill_workers.engines.ray_lease import SHORTEST_LEASE_SECONDS
from shardmill_workers.engines.slots import FairSlots
from shardmill_workers.engines.wire import frame, next_pickle
from shardmill_workers.engines.worker_handle import NeverStartedError
from shardmill_workers.errors import ShardmillError, UsageError

_CONNECT_SECONDS = 120.0
_STOP_SECONDS = 20.0
# Ray's sockets lie some 70 characters below its folder, and a socket's path holds 107.
_LONGEST_TEMPORARY_FOLDER = 18


class _DriverHandle:
    def __init__(self, address: str, local_cpus: int, on_cpus: Callable[[int], None]) -> None:
        self._address = address
        self._on_cpus = on_cpus
        parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(
            prefix="ray-", dir=parent if len(parent) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
        )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._channel, theirs = socket.socketpair()
        with theirs:
            module = [sys.executable, "-P", "-m", "shardmill_workers.engines.ray_driver"]
            self._process = subprocess.Popen(
                [*module, str(theirs.fileno()), self._folder, address, str(local_cpus)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # out of reach of Ctrl-C: the parent decides what stops
            )
        self._known: set[str] = set()
        self._numbers = itertools.count()
        self._attempts: dict[int, tuple[asyncio.Future[Any], OnProgress]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self.is_alive = False

    async def connect(self) -> None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                self._reader, self._writer = await asyncio.open_connection(sock=self._channel)
                kind, value = pickle.loads(await next_pickle(self._reader))
        except TimeoutError:
            raise self._failure(f"no answer in {_CONNECT_SECONDS:.0f} seconds") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise self._failure("its driver ended") from None
        if kind == "refused":
            raise ShardmillError(value)
        self._on_cpus(value)
        self.is_alive = True
        self._listener = asyncio.create_task(self._listen())

    def _failure(self, reason: str) -> ShardmillError:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 500, max(size - 500, 0)).decode(errors="replace")
        if last := tail.strip().rpartition("\n")[2]:
            reason += f" ({last})"
        if self._address == "local":
            return ShardmillError(f"cannot start a local Ray cluster: {reason}")
        return ShardmillError(cannot_join(self._address, reason))

    def _send(self, *message: object) -> None:
        if self.is_alive and self._writer is not None:
            self._writer.write(frame(message))

    async def _listen(self) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    self._handle(*pickle.loads(await next_pickle(self._reader)))
        finally:
            self.is_alive = False
            self._kill()
            # The leases can no longer be renewed; let them run out.
            asyncio.get_running_loop().call_later(SHORTEST_LEASE_SECONDS, self._fail_attempts)

    def _handle(self, kind: str, number: int, *arguments: Any) -> None:
        if kind == "cpus":
            self._on_cpus(number)
        elif kind == "progress":
            self._attempts[number][1](*arguments)
        elif kind == "done":
            self._attempts.pop(number)[0].set_result(arguments[0])

    def _fail_attempts(self) -> None:
        lost = pickle.dumps(WorkerLostError("the connection to the Ray cluster was lost"))
        while self._attempts:
            self._attempts.popitem()[1][0].set_result(lost)

    async def run(self, call: Call, on_progress: OnProgress) -> Report | Exception:
        if call.shared.key not in self._known:
            self._known.add(call.shared.key)
            self._send("share", call.shared.key, call.shared.pickled, call.landmarks)
        number, done = next(self._numbers), asyncio.get_running_loop().create_future()
        self._attempts[number] = (done, on_progress)
        self._send("run", number, call.shared.key, call.payload, call.roots)
        try:
            outcome: Report | Exception = pickle.loads(await asyncio.shield(done))
        except asyncio.CancelledError:
            self._send("cancel", number)
            # A driver that is stuck, on a head node that has gone for instance, is no use.
            watchdog = asyncio.get_running_loop().call_later(_STOP_SECONDS, self._kill)
            done.add_done_callback(lambda _: watchdog.cancel())
            await uninterrupted(done)
            raise
        return outcome

    def forget(self, key: str) -> None:
        if key in self._known:
            self._known.remove(key)
            self._send("forget", key)

    async def close(self) -> None:
        self.is_alive = False
        if self._writer is None:
            self._channel.close()
        else:
            self._writer.transport.abort()
        self._kill()
        await asyncio.to_thread(self._clean_up)

    def _kill(self) -> None:
        """End the driver, and with it the processes of a local cluster."""
        if self._process.returncode is None:  # until it is waited for, its id is not reused
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _clean_up(self) -> None:
        self._process.wait()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class RayEngine(Engine):
    """`workers` bounds the tasks in flight; by default there is one for each CPU of the cluster."""

    spans_machines = True

    def __init__(self, workers: int | None = None, ray_address: str | None = None) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError(
                "--engine ray needs shardmill's `ray` extra; "
                "run `pip install '.[ray]'` in its source folder",
                "engine",
            )
        self._address = ray_address or os.environ.get("RAY_ADDRESS") or "local"
        if self._address not in ("local", "auto") and not split_address(self._address):
            raise UsageError(
                "the Ray address must be the head node's HOST:PORT (usually port 6379), `auto` or "
                "`local`; ray:// and http:// addresses are not supported, so run shardmill on a "
                "node of the cluster",
                "ray_address",
            )
        self.spans_machines = self._address != "local"
        self._bound = workers
        self.workers = self._local_cpus = workers or default_workers()
        self._slots = FairSlots(self.workers)
        self._driver: _DriverHandle | None = None
        self._connecting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._connected_driver()
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._driver is not None:
            await self._driver.close()

    def _resize(self, cpus: int) -> None:
        # With no CPUs, one waiting task tells Ray's autoscaler to add a node.
        self.workers = self._bound or max(cpus, 1)
        self._slots.resize(self.workers)

    async def _connected_driver(self) -> _DriverHandle:
        async with self._connecting:
            if self._driver is None or not self._driver.is_alive:
                await self.__aexit__()
                self._driver = None
                driver = _DriverHandle(self._address, self._local_cpus, self._resize)
                try:
                    await driver.connect()
                except BaseException:
                    await driver.close()
                    raise
                self._driver = driver
            return self._driver

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        async with self._slots.held(call.job_id, call.priority):
            while True:
                outcome = await (await self._connected_driver()).run(call, on_progress)
                if not isinstance(outcome, NeverStartedError):
                    break
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget(self, shared: SharedData) -> None:
        if self._driver is not None:
            self._driver.forget(shared.key)
