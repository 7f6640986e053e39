"""An HTTP/1.1 proxy on loopback that slows a local service down, or breaks its answers.

with proxy(s3_service.port, latency=0.03) as running:    # on a thread; `running.port`
with proxy_process(port, bandwidth=100e6) as port:       # in a process, for benchmarks
python -m tests.support.proxy UPSTREAM_PORT --latency 0.03 --reset 0.1
"""

import argparse
import asyncio
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass

FAULTS = ("reset", "stall", "cut", "unavailable", "lose_answer")
_BLOCK = 256 << 10
_BURST_SECONDS = 0.05
_SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"


@dataclass
class Behaviour:
    """Each fault is the chance that a request meets it. May be changed while the proxy runs."""

    latency: float = 0.0
    """Seconds added to each request."""
    bandwidth: float = 0.0
    """Bytes a second in each direction, for all connections together. 0: no cap."""
    reset: float = 0.0
    """The connection is reset before the service sees the request."""
    stall: float = 0.0
    """The answer stops half-way, and the connection stays open."""
    cut: float = 0.0
    """The connection closes half-way through the answer."""
    unavailable: float = 0.0
    """The proxy answers 503."""
    lose_answer: float = 0.0
    """The service does what was asked, and then the connection is reset."""
    seed: int = 0
    script: Callable[[str], str | None] | None = None
    """Chooses the fault for a request line, instead of chance."""


class _Link:
    """One direction of the capped line."""

    def __init__(self, behaviour):
        self._behaviour, self._free_at = behaviour, 0.0

    async def carry(self, size):
        if self._behaviour.bandwidth:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS)
            self._free_at += size / self._behaviour.bandwidth
            await asyncio.sleep(self._free_at - now)


class _Peer:
    """A socket read through one reused buffer: asyncio's streams copy too much for benchmarks."""

    def __init__(self, connection):
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._loop = connection, asyncio.get_running_loop()
        self._buffer, self._unread = memoryview(bytearray(_BLOCK)), b""

    async def read(self, most):
        if self._unread:
            block, self._unread = self._unread[:most], self._unread[most:]
            return block
        if not (size := await self._loop.sock_recv_into(self.socket, self._buffer[:most])):
            raise ConnectionError("closed")
        return self._buffer[:size]

    async def read_until(self, end):
        data = b""
        while end not in data:
            data += await self.read(4096)
        head, _, rest = data.partition(end)
        self._unread = rest + self._unread
        return head + end

    async def send(self, data):
        await self._loop.sock_sendall(self.socket, data)

    async def blocks(self, size):
        while size:
            block = await self.read(min(size, _BLOCK))
            size -= len(block)
            yield block

    async def body(self, head):
        """Yield a message's body as it is framed."""
        if not re.search(rb"(?i)\r\ntransfer-encoding: *chunked", head):
            async for block in self.blocks(_content_length(head)):
                yield block
            return
        size = None
        while size != 0:
            yield (line := await self.read_until(b"\r\n"))
            size = int(line.split(b";")[0], 16)
            async for block in self.blocks(size + 2):
                yield block

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _content_length(head):
    match = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
    return int(match[1]) if match else 0


class Proxy:
    def __init__(self, upstream_port, behaviour, port=0):
        self.behaviour = behaviour
        self.requests = []
        """The request lines so far."""
        self.faults = Counter()
        self.most_in_flight = 0
        self._in_flight = 0
        self._upstream = ("127.0.0.1", upstream_port)
        self._random = random.Random(behaviour.seed)
        self._up, self._down = _Link(behaviour), _Link(behaviour)
        self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]

    async def serve(self):
        with self._listener:
            async with asyncio.TaskGroup() as connections:
                while True:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                    connections.create_task(self._attend(connection))

    async def _attend(self, connection):
        with connection, socket.socket() as upstream, suppress(OSError):
            client, server = _Peer(connection), _Peer(upstream)
            await asyncio.get_running_loop().sock_connect(upstream, self._upstream)
            keep_open = True
            while keep_open:
                head = await client.read_until(b"\r\n\r\n")
                self._in_flight += 1
                self.most_in_flight = max(self.most_in_flight, self._in_flight)
                try:
                    keep_open = await self._exchange(head, client, server)
                finally:
                    self._in_flight -= 1

    def _choose_fault(self, line):
        if self.behaviour.script is not None:
            return self.behaviour.script(line)
        roll = self._random.random()
        for fault in FAULTS:
            if (roll := roll - getattr(self.behaviour, fault)) < 0:
                return fault
        return None

    async def _exchange(self, head, client, server):
        """Handle one request, and return whether the connection stays open."""
        line = head.partition(b"\r\n")[0].decode()
        self.requests.append(line)
        if fault := self._choose_fault(line):
            self.faults[fault] += 1
        await asyncio.sleep(self.behaviour.latency)
        if fault == "reset":
            return client.reset()
        if fault != "unavailable":
            await server.send(head)
        async for block in client.body(head):
            if fault != "unavailable":
                await self._up.carry(len(block))
                await server.send(block)
        bodiless = line.startswith("HEAD")
        if fault == "unavailable":
            answer = b"HTTP/1.1 503 Slow Down\r\nContent-Length: %d\r\n\r\n" % len(_SLOW_DOWN)
            await client.send(answer + (b"" if bodiless else _SLOW_DOWN))
            return True
        while (answer := await server.read_until(b"\r\n\r\n"))[9:12] == b"100":
            pass
        if fault == "lose_answer":
            return client.reset()
        if fault:
            size = 0 if bodiless else _content_length(answer)
            await client.send(answer if size else answer[: len(answer) // 2])
            async for block in server.blocks(size // 2):
                await client.send(block)
            if fault == "stall":
                await client.read(1)  # until the client gives up
            return False
        await client.send(answer)
        if not bodiless:
            async for block in server.body(answer):
                await self._down.carry(len(block))
                await client.send(block)
        return not re.search(rb"(?i)\r\nconnection: *close", answer)


@contextmanager
def proxy(upstream_port, **behaviour):
    """Run a `Proxy` on a thread. The keywords are `Behaviour`'s."""
    running = Proxy(upstream_port, Behaviour(**behaviour))
    loop = asyncio.new_event_loop()
    serving = loop.create_task(running.serve())
    thread = threading.Thread(target=lambda: loop.run_until_complete(asyncio.wait([serving])))
    thread.start()
    try:
        yield running
    finally:
        loop.call_soon_threadsafe(serving.cancel)
        thread.join()
        loop.close()


@contextmanager
def proxy_process(upstream_port, **behaviour):
    """Run a proxy in a process of its own, and yield its port."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in behaviour.items()]
    command = [sys.executable, "-P", __file__, str(upstream_port), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description="Prints its port, then serves until killed.")
    parser.add_argument("upstream_port", type=int)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    for name in ("latency", "bandwidth", *FAULTS):
        parser.add_argument(f"--{name.replace('_', '-')}", type=float, default=0.0)
    options = vars(parser.parse_args())
    upstream_port, port = options.pop("upstream_port"), options.pop("port")
    running = Proxy(upstream_port, Behaviour(**options), port)
    print(running.port, flush=True)
    asyncio.run(running.serve())


if __name__ == "__main__":
    main()
