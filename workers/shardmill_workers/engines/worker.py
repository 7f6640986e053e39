"""A worker process. It talks to its parent over a socket, and ends when that closes."""

import asyncio
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from typing import Any

from shardmill_workers.engines.execution import execute

HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._send_lock = threading.Lock()  # tasks may report progress from threads
        self._loop = asyncio.new_event_loop()
        self._phases: dict[str, Any] = {}
        self._running: asyncio.Task[Any] | None = None

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._loop.run_forever()

    def _listen(self) -> None:
        # In a thread, so that a busy task cannot keep the worker alive after its parent.
        try:
            with self._channel.makefile("rb") as stream:
                while header := stream.read(HEADER.size):
                    message = pickle.loads(stream.read(*HEADER.unpack(header)))
                    self._loop.call_soon_threadsafe(self._handle, *message)
        finally:
            os._exit(0)

    def _send(self, *message: object) -> None:
        with self._send_lock:
            self._channel.sendall(frame(message))

    def _handle(self, kind: str, *arguments: Any) -> None:
        if kind == "run":
            self._running = self._loop.create_task(self._run(*arguments))
            self._running.add_done_callback(self._report)
        elif kind == "forget":
            self._phases.pop(arguments[0], None)
        elif self._running is not None:
            self._running.cancel()

    async def _run(
        self, key: str, pickled: bytes | None, payload: bytes, roots: tuple[str, ...] | None
    ) -> object:
        if pickled is not None:
            self._phases[key] = pickle.loads(pickled)
        return await execute(
            self._phases[key], payload, roots, lambda *done: self._send("progress", *done)
        )

    def _report(self, task: asyncio.Task[Any]) -> None:
        self._running = None
        try:
            self._send("done", None if task.cancelled() else task.result())
        except Exception as error:
            self._send("done", RuntimeError(repr(error)))


def serve(channel: socket.socket) -> None:
    # A terminal signals the whole process group; the parent decides what stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _Worker(channel).serve()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
