"""Notes what a job's tasks write, and lets them write only while it holds its lease."""

import asyncio
import time

from shardmill_workers.pipeline.lease import Lease
from shardmill_workers.storage import locations
from shardmill_workers.storage.guard import Confirm

TRUST_SECONDS = 1.0

Written = dict[str, int]
"""How far each file was written, by its location relative to the work area's parent."""

_last_seen = ("", 0.0)
"""The lease that this process last found in place, and when."""


class TaskGuard:
    """A `WriteGuard`. With `syncs_disk`, the job syncs the area's whole disk, not each file."""

    def __init__(self, lease: Lease, syncs_disk: bool) -> None:
        self.written: Written = {}
        self._lease, self._syncs_disk = lease, syncs_disk
        self._checking = asyncio.Lock()

    def syncs_later(self, location: str) -> bool:
        return self._syncs_disk and locations.is_within(location, self._lease.area)

    async def permit(self, location: str) -> None:
        global _last_seen
        # The wall clock, unlike the monotonic one, runs on while a machine is suspended.
        asked_at = time.time()
        async with self._checking:  # one check, however slow, serves all who were waiting for it
            (token, seen_at), now = _last_seen, time.time()
            if token != self._lease.token or not asked_at - TRUST_SECONDS < seen_at <= now:
                await self._lease.verify()
                _last_seen = (self._lease.token, now)

    @property
    def confirm(self) -> Confirm | None:
        return self._lease.confirm

    def record(self, location: str, end: int) -> None:
        base = locations.parent(self._lease.area)
        if locations.is_within(location, base):
            note_written(self.written, {locations.relative(location, base): end})


def note_written(written: Written, more: Written) -> None:
    for name, end in more.items():
        written[name] = max(end, written.get(name, 0))
