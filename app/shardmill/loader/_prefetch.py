"""Keeps batches ready: processes read them, and a thread of the trainer's takes them in turn."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle

from shardmill.loader import _worker
from shardmill.loader._batches import Batch, Batcher
from shardmill.loader._errors import WorkerError
from shardmill.loader._feed import Feed, Load

# Besides these, the trainer has one load, and each worker has one or two.
_LOADS_AHEAD = 2
_CHANNEL_BYTES = 1 << 21
_EXIT_SECONDS = 5


class Prefetcher:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._workers: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._ready: queue.SimpleQueue[Iterable[Batch] | BaseException] = queue.SimpleQueue()
        # Simple queues, because a finalizer may call `stop` at any moment, in any thread.
        self._tickets: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, feed: Feed, batcher: Batcher, workers: int) -> None:
        for _ in range(workers):
            self._workers.append(_launch(feed.files.cache.descriptor))
        for _ in range(_LOADS_AHEAD):
            self._tickets.put(True)
        thread = threading.Thread(
            target=self._collect, args=(feed, batcher), name="shardmill-prefetch", daemon=True
        )
        thread.start()
        self._thread = thread

    def batches(self) -> Iterator[Batch]:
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
            self._tickets.put(True)
            yield from ready

    def stop(self) -> None:
        self._tickets.put(False)
        for process, channel in self._workers:
            process.kill()  # they hold nothing that could be lost
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_EXIT_SECONDS)
        for process, channel in self._workers:
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._ready.put(WorkerError("the loader was closed"))

    def _collect(self, feed: Feed, batcher: Batcher) -> None:
        try:
            batcher.enter_thread()
            for number, (_, channel) in enumerate(self._workers):
                with suppress(ConnectionError):  # its turn will tell
                    _worker.send(channel, (feed, number, len(self._workers)))
            turns = cycle(range(len(self._workers)))
            while self._tickets.get():
                load = self._receive(next(turns))
                batches = batcher.batches(load)
                self._ready.put(batches if batcher.is_quick(load) else list(batches))
        except BaseException as error:
            self._ready.put(error)

    def _receive(self, number: int) -> Load:
        process, channel = self._workers[number]
        name = f"loader worker {number} (pid {process.pid})"
        try:
            message = _worker.receive(channel)
        except (EOFError, ConnectionError):
            raise WorkerError(f"{name} {_fate(process.wait(_EXIT_SECONDS))}") from None
        if isinstance(message, Load):
            return message
        raise (
            message if isinstance(message, Exception) else WorkerError(f"{name} failed:\n{message}")
        )


def _launch(cache: int | None) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """No fork, which CUDA and blob clients do not survive; no second run of the user's script."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with theirs:
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHANNEL_BYTES)
        code = f"from {_worker.__name__} import main; main({theirs.fileno()}, {os.getpid()})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *([] if cache is None else [cache])],
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the trainer, which may want to take another step.
            process_group=0,
        )
    return process, ours


def _fate(status: int) -> str:
    if status >= 0:
        return f"died with exit status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
