"""How many requests a process has in flight to one bucket: more, the further away it is.

Their bytes are bounded elsewhere, by windows and writers, so this matters for small requests.
"""

import asyncio
import math
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

LEAST_REQUESTS, MOST_REQUESTS = 32, 128
_REQUESTS_A_SECOND = 3000
"""About what one process can handle, and less than S3 allows for one prefix."""
_SAMPLES = 16
"""The first requests also wait for their connections."""


def requests_for(latency: float) -> int:
    # Each takes a socket, and a job's two buckets must leave some descriptors for its files.
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
    return max(LEAST_REQUESTS, min(round(latency * _REQUESTS_A_SECOND), descriptors, MOST_REQUESTS))


@dataclass
class _OfLoop:
    free: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LEAST_REQUESTS))
    total: int = LEAST_REQUESTS


class RequestSlots:
    def __init__(self) -> None:
        self._of_loop: dict[asyncio.AbstractEventLoop, _OfLoop] = {}
        self._answers, self._quickest = 0, math.inf

    @asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        if (slots := self._of_loop.get(loop)) is None:
            living = {key: old for key, old in list(self._of_loop.items()) if not key.is_closed()}
            self._of_loop = {**living, loop: (slots := _OfLoop())}
        async with slots.free:
            asked_at = time.monotonic()
            yield
        # The quickest, since a store or a machine that is merely busy gains nothing from more.
        self._quickest = min(self._quickest, time.monotonic() - asked_at)
        self._answers += 1
        if self._answers >= _SAMPLES and slots.total < requests_for(self._quickest):
            slots.total += 1
            slots.free.release()
