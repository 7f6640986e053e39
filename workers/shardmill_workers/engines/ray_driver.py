"""The process that is Ray's driver. It talks to its parent over a socket, and ends with it.

Ray ends a driver that loses its cluster, takes over its signals and blocks while connecting, none
of which a daemon can afford.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from shardmill_workers.engines import ray_cluster
from shardmill_workers.engines.wire import frame, listen
from shardmill_workers.errors import ShardmillError


class _Driver:
    def __init__(self, channel: socket.socket, folder: str) -> None:
        self._channel = channel
        self._folder = folder
        self._deliver: Callable[..., object] = lambda _message: None

    def _send(self, *message: object) -> None:
        self._channel.sendall(frame(message))

    def serve(self, address: str, cpus: int) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            home = None
            if address == "local":
                home = os.path.expanduser("~")
                ray_cluster.start_local(cpus, self._folder)
            else:
                ray_cluster.join(address, self._folder)
            asyncio.run(self._dispatch(home))
        except* ShardmillError as errors:
            self._send("refused", str(errors.exceptions[0]))
        except* Exception:
            traceback.print_exc()
        finally:
            self._end()

    async def _dispatch(self, home: str | None) -> None:
        from shardmill_workers.engines.ray_dispatch import Dispatcher

        async with asyncio.TaskGroup() as group:
            dispatcher = Dispatcher(group, self._send, home)
            await dispatcher.survey()
            loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[object, ...]]()
            self._deliver = lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message)
            group.create_task(dispatcher.follow())
            while True:
                method, *arguments = await inbox.get()
                getattr(dispatcher, str(method))(*arguments)

    def _listen(self) -> None:
        # In a thread, so that the parent's end is noticed even while Ray is connecting.
        try:
            listen(self._channel, lambda message: self._deliver(message))
        finally:
            self._end()

    def _end(self) -> NoReturn:
        # Ray stops the tasks of a driver that has gone. A local cluster is in this process group.
        sys.stderr.flush()
        shutil.rmtree(self._folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


if __name__ == "__main__":
    descriptor, folder, address, cpus = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    _Driver(socket.socket(fileno=int(descriptor)), folder).serve(address, int(cpus))
