"""Bounded concurrency for asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def cancel_and_wait(futures: Iterable[asyncio.Future[Any]]) -> None:
    pending = list(futures)
    for future in pending:
        future.cancel()
    await asyncio.gather(*pending, return_exceptions=True)


async def read_ahead(
    fetch: Callable[[T], Awaitable[R]], items: Iterable[T], depth: int
) -> AsyncGenerator[R, None]:
    """Yield `fetch(item)` in order, with at most `depth` results fetched but not yet yielded.

    Close it with `contextlib.aclosing`, so that an error stops the fetches in flight.
    """
    pending: deque[asyncio.Future[R]] = deque()
    try:
        for item in items:
            pending.append(asyncio.ensure_future(fetch(item)))
            if len(pending) >= depth:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        await cancel_and_wait(pending)


async def map_bounded(
    function: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int
) -> list[R]:
    """Start the items in order, `limit` at a time. The first error cancels the rest."""
    numbered = list(enumerate(items))
    waiting = iter(numbered)
    results: dict[int, R] = {}

    async def drain() -> None:
        for index, item in waiting:
            results[index] = await function(item)

    lanes = [asyncio.ensure_future(drain()) for _ in range(min(limit, len(numbered)))]
    try:
        await asyncio.gather(*lanes)
    finally:
        await cancel_and_wait(lanes)
    return [results[index] for index, _ in numbered]
