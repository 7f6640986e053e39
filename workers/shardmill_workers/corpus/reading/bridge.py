"""Lets blocking readers, which run in a thread, use the async storage."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakSet

from shardmill_workers import storage
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import ByteRange, FileInfo

T = TypeVar("T")

BLOCK_BYTES = 256 * KIB
"""What the readers take at a time: little enough for a slow tokenizer to show progress."""


class Bridge:
    """Made on the event loop, and used from another thread."""

    def __init__(self) -> None:
        self.bytes_taken = 0
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # holds the daemon's roots
        self._lock = threading.Lock()
        self._pending: WeakSet[Future[list[memoryview]]] = WeakSet()
        self._closed = False

    def read_each(
        self, requests: Iterable[Sequence[ByteRange]], depth: int = 1
    ) -> Iterator[list[memoryview]]:
        """Answer each request in order, with at most `depth` of them in flight."""
        started: deque[Future[list[memoryview]]] = deque()
        for ranges in requests:
            started.append(self._start(ranges))
            if len(started) >= depth:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    def _start(self, ranges: Sequence[ByteRange]) -> Future[list[memoryview]]:
        with self._lock:
            if self._closed:
                raise CancelledError
            future = self._context.copy().run(
                asyncio.run_coroutine_threadsafe, storage.read_ranges(ranges), self._loop
            )
            self._pending.add(future)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for future in self._pending:
                future.cancel()


@dataclass(frozen=True)
class SourceFile:
    """A file to read, whose `content` may have been fetched already."""

    file: FileInfo
    bridge: Bridge
    content: memoryview | None = None

    def read(self, offset: int, length: int) -> memoryview:
        """Return fewer bytes at the end of the file."""
        length = min(length, self.file.size - offset)
        if length <= 0:
            return memoryview(b"")
        self.bridge.bytes_taken += length
        if self.content is not None:
            return self.content[offset : offset + length]
        return next(self.bridge.read_each([[ByteRange(self.file, offset, length)]]))[0]

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        hints = storage.traits(self.file.location)
        requests = (
            [ByteRange(self.file, at, min(hints.window_bytes, stop - at))]
            for at in range(start, stop, hints.window_bytes)
        )
        fetched = self.bridge.read_each(requests, hints.windows_ahead)
        for (window,) in fetched if self.content is None else [[self.content[start:stop]]]:
            for at in range(0, len(window), BLOCK_BYTES):
                block = bytes(window[at : at + BLOCK_BYTES])
                self.bridge.bytes_taken += len(block)
                yield block


async def pull(
    items: Callable[[Bridge], Generator[T, None, None]], thread: Executor | None = None
) -> AsyncGenerator[T, None]:
    """Run a blocking generator, an item at a time. Use `contextlib.aclosing`."""
    bridge = Bridge()
    generator = items(bridge)
    step: asyncio.Future[T | None] | None = None
    try:
        while True:
            step = asyncio.get_running_loop().run_in_executor(thread, next, generator, None)
            if (item := await asyncio.shield(step)) is None:
                return
            yield item
    finally:
        bridge.close()
        if step is not None:  # a thread cannot be cancelled: it ends at its next read
            await asyncio.gather(step, return_exceptions=True)
        generator.close()
