"""The one way to try again. Put it around nothing that retries by itself for as long."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay
from tenacity import wait_random_exponential as growing_pauses

from shardmill_workers.errors import PassingStorageError

T = TypeVar("T")


async def retried(
    attempt: Callable[[], Awaitable[T]],
    seconds: float,
    passing: type[Exception] = PassingStorageError,
    longest_pause: float = 5,
) -> T:
    """Repeat `attempt` while it raises `passing`. The first such error after `seconds` is final."""

    async def once() -> T:  # tenacity awaits only what is declared async
        return await attempt()

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(passing),
        stop=stop_after_delay(seconds),
        wait=growing_pauses(multiplier=0.2, max=longest_pause),
        reraise=True,
    )
    return await retrying(once)
