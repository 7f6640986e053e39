"""Stops the tasks of a job that has lost its destination, and notes what the others write."""

import asyncio
import time
from dataclasses import dataclass

from shardmill_workers import storage
from shardmill_workers.pipeline.claim import taken_over
from shardmill_workers.storage import locations

TRUST_SECONDS = 1.0

Written = dict[str, int]
"""How far each file was written, by its location relative to the work area's parent."""

_last_seen = ("", 0.0)
"""The claim that this process last found in place, and when."""


@dataclass(frozen=True)
class Fence:
    folder: str
    area: str
    claim: str
    syncs_disk: bool
    """Whether the job syncs the area's whole disk, so that tasks need not sync each file."""


class FenceGuard:
    """A `WriteGuard` for one task."""

    def __init__(self, fence: Fence) -> None:
        self.written: Written = {}
        self._fence = fence
        self._checking = asyncio.Lock()

    def _is_trusted(self) -> bool:
        claim, seen_at = _last_seen
        # The wall clock, unlike the monotonic one, runs on while a machine is suspended.
        return claim == self._fence.claim and 0 <= time.time() - seen_at < TRUST_SECONDS

    def syncs_later(self, location: str) -> bool:
        return self._fence.syncs_disk and locations.is_within(location, self._fence.area)

    async def permit(self, location: str) -> None:
        global _last_seen
        if self._is_trusted():
            return
        async with self._checking:
            if not self._is_trusted():
                asked_at = time.time()
                if await storage.stat(self._fence.claim) is None:
                    raise taken_over(self._fence.folder)
                _last_seen = (self._fence.claim, asked_at)

    def record(self, location: str, end: int) -> None:
        base = locations.parent(self._fence.area)
        if locations.is_within(location, base):
            note_written(self.written, {locations.relative(location, base): end})


def note_written(written: Written, more: Written) -> None:
    for name, end in more.items():
        written[name] = max(end, written.get(name, 0))
