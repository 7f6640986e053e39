"""Bounded concurrency for asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def uninterrupted(work: Awaitable[R]) -> R:
    """Let `work` end before a cancellation of the caller takes effect."""
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is None:
        return future.result()
    raise cancellation from (None if future.cancelled() else future.exception())


async def cancel_and_wait(futures: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel each once only, since a second time would cut its clean-up short."""
    pending = list(futures)
    for future in pending:
        future.cancel()
    if pending:
        await uninterrupted(asyncio.gather(*pending, return_exceptions=True))


async def with_grace(work: Awaitable[R], seconds: float) -> R:
    """Give `work` this long to end before a cancellation of the caller reaches it."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        try:
            await uninterrupted(asyncio.wait([future], timeout=seconds))
        finally:
            await cancel_and_wait([future])
        raise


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
        if lanes:  # unlike gather, wait does not pass a cancellation on
            ended, _ = await asyncio.wait(lanes, return_when=asyncio.FIRST_EXCEPTION)
            for lane in ended:
                lane.result()
    finally:
        await cancel_and_wait(lanes)
    return [results[index] for index, _ in numbered]
