"""What the daemon's endless loops share."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardmill.jobs.logs import log
from shardmill.jobs.refusals import StoreUnavailableError


@contextmanager
def surviving(chore: str) -> Iterator[None]:
    """For one round of a chore that must go on for as long as the daemon does."""
    try:
        yield
    except StoreUnavailableError:
        pass  # the scheduler logs it, once
    except Exception:
        log.exception("%s met an error, and goes on", chore)


async def rest(woken: asyncio.Event, seconds: float) -> None:
    """Not `wait_for`, which in Python 3.11 loses a cancellation that comes with the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await woken.wait()
    woken.clear()
