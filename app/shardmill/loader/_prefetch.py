"""Keeps batches ready: processes read them, and a thread of the trainer's takes them in turn."""

import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle

import numpy as np

from shardmill.loader import _worker
from shardmill.loader._batches import Batcher, TensorBatch
from shardmill.loader._errors import WorkerError
from shardmill.loader._feed import Feed, Load

_EXIT_SECONDS = 5
_HURRIED_SECONDS = 0.1


class Prefetcher:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._workers: list[_Worker] = []
        # Simple queues, because a finalizer may call `stop` at any moment, in any thread.
        self._ready: queue.SimpleQueue[Iterable[TensorBatch] | BaseException] = queue.SimpleQueue()
        self._tickets: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, feed: Feed, batcher: Batcher, workers: int) -> None:
        for _ in range(workers):
            self._workers.append(_Worker(feed))
        for _ in range(_worker.LOADS_AHEAD):
            self._tickets.put(True)
        thread = threading.Thread(
            target=self._collect, args=(feed, batcher), name="shardmill-prefetch", daemon=True
        )
        thread.start()
        self._thread = thread

    def batches(self) -> Iterator[TensorBatch]:
        while True:
            try:
                ready = self._ready.get(timeout=self._timeout)
            except queue.Empty:
                raise WorkerError(
                    f"the loader's workers gave no batch in {self._timeout:g} s; "
                    "check the storage, or raise timeout"
                ) from None
            if isinstance(ready, BaseException):
                raise ready
            self._tickets.put(True)  # the load before this one is used up, so its slot is free
            yield from ready

    def stop(self) -> None:
        self._ready.put(WorkerError("the loader was closed"))
        self._tickets.put(False)
        for worker in self._workers:
            worker.process.kill()  # they hold nothing that could be lost
            with suppress(OSError):
                worker.channel.shutdown(socket.SHUT_RDWR)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_EXIT_SECONDS)
        for worker in self._workers:
            worker.channel.close()
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(_EXIT_SECONDS)

    def _collect(self, feed: Feed, batcher: Batcher) -> None:
        try:
            batcher.enter_thread()
            for number, worker in enumerate(self._workers):
                worker.tell((feed, number, len(self._workers)))
            turns = cycle(self._workers)
            asked = -math.inf
            while self._tickets.get():
                before, asked = asked, time.monotonic()
                load = next(turns).take()
                batches = batcher.batches(load)
                # Small batches cost least when made on demand, while they fit the processor's
                # cache. A trainer that takes its time gains more from finding them made.
                on_demand = batcher.is_quick(load) and asked - before < _HURRIED_SECONDS
                self._ready.put(batches if on_demand else list(batches))
        except BaseException as error:
            self._ready.put(error)


class _Worker:
    """No fork, which CUDA and blob clients do not survive; no second run of the user's script."""

    def __init__(self, feed: Feed) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        # Not in /dev/shm, which containers keep small, and where a killed run would leave it.
        with theirs, open(os.memfd_create("shardmill-loader"), "r+b") as memory:
            self._slots = cycle(_worker.map_ring(memory.fileno(), feed))
            passed, cache = (theirs.fileno(), memory.fileno()), feed.files.cache.descriptor
            code = f"from {_worker.__name__} import main; main{(*passed, os.getpid())}"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=passed if cache is None else (*passed, cache),
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the trainer, which may want to take another step.
                process_group=0,
            )

    def tell(self, message: object) -> None:
        with suppress(ConnectionError):  # the next `take` says what happened
            _worker.send(self.channel, message)

    def take(self) -> Load:
        name = f"a loader worker (pid {self.process.pid})"
        try:
            message = _worker.receive(self.channel)
        except (EOFError, ConnectionError):
            raise WorkerError(f"{name} {_fate(self.process.wait(_EXIT_SECONDS))}") from None
        if isinstance(message, Exception):
            raise message
        if isinstance(message, str):
            raise WorkerError(f"{name} failed:\n{message}")
        self.tell(None)
        return Load(next(self._slots), np.frombuffer(message, np.int64))


def _fate(status: int) -> str:
    if status >= 0:
        return f"died with exit status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
