"""A worker process. It talks to its parent over a socket, and never outlives it."""

import asyncio
import contextvars
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from shardmill_workers.engines.base import TaskCrashedError
from shardmill_workers.engines.execution import execute, release_memory, tune_process
from shardmill_workers.engines.wire import frame, listen

_PR_SET_PDEATHSIG = 1


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._send_lock = threading.Lock()  # tasks may report progress from threads
        self._loop = asyncio.new_event_loop()
        self._phases: dict[str, Any] = {}
        self._running: asyncio.Task[Any] | None = None

    def serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        threading.Thread(target=self._listen, daemon=True).start()
        self._loop.run_forever()

    def _listen(self) -> None:
        # In a thread, so that a busy task cannot keep the worker alive after its parent.
        try:
            listen(self._channel, lambda sent: self._loop.call_soon_threadsafe(self._handle, *sent))
        finally:
            os._exit(0)

    def _send(self, *message: object) -> None:
        data = frame(message)
        with self._send_lock, suppress(ConnectionError):
            self._channel.sendall(data)

    def _handle(self, kind: str, *arguments: Any) -> None:
        if kind == "run":
            self._running = self._loop.create_task(self._run(*arguments))
            self._running.add_done_callback(self._report)
        elif kind == "forget":
            self._phases.pop(arguments[0], None)
            release_memory()
        elif self._running is not None:
            self._running.cancel()

    async def _run(
        self, key: str, pickled: bytes | None, payload: bytes, roots: tuple[str, ...] | None
    ) -> object:
        task = self._running

        def on_progress(*done: object) -> None:
            if self._running is task:  # a thread may outlast its task
                self._send("progress", *done)

        self._send("started")
        if pickled is not None:
            self._phases[key] = pickled
        if isinstance(self._phases[key], bytes):
            self._phases[key] = pickle.loads(self._phases[key])
        return await execute(self._phases[key], payload, roots, on_progress)

    def _report(self, task: asyncio.Task[Any]) -> None:
        self._running = None
        try:
            self._send("done", task.result())
        except (Exception, asyncio.CancelledError):
            self._send("done", TaskCrashedError(traceback.format_exc()))


def _die_with(parent: int) -> None:
    """The kernel does it, so it holds even while C code has the interpreter locked."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)


def _quiet_streams() -> None:
    """The parent's standard output may be JSON that a program reads."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    try:
        os.dup2(2, 1)
    except OSError:
        os.dup2(nothing, 1)
    os.close(nothing)
    stream = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = stream


def serve(descriptor: int, parent: int) -> NoReturn:
    """Starts with signals blocked."""
    try:
        _die_with(parent)
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        # A terminal signals the whole process group; the parent decides what stops.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _quiet_streams()
        tune_process()
        channel = socket.socket(fileno=descriptor)
        channel.set_inheritable(False)
        # A task's own child must not hide this process's death by holding the socket open.
        os.register_at_fork(after_in_child=lambda: drop(descriptor))
        contextvars.Context().run(_Worker(channel).serve)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def drop(descriptor: int) -> None:
    """Its number stays taken, since an object from before a fork may still close it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
