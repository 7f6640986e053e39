"""Which job may write a destination.

A job puts a file with a name of its own in its work area, and then looks for other jobs' files. Of
two that start together at least one sees the other. Removing the file revokes the lease.

A conditional write to one shared name would be weaker: it cannot see a job inside or around the
folder, some stores ignore it, and none can make the removal at a job's end conditional.
"""

import asyncio
import itertools
import os
import random
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline import areas, documents
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.guard import Confirm

LEASE_SECONDS = 30.0
BEAT_SECONDS = 3.0
FILES = ("claim-*.json",)
_MOST_TURNS = 8

_held_here: set[str] = set()


class TakenError(ShardmillError):
    """Another live job owns the destination."""


class TakenOverError(ShardmillError):
    """This job no longer owns its destination, and must leave it alone."""


def _machine() -> str | None:
    """The same for two processes only if each can look the other's pid up."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        if os.readlink("/proc/self") == str(os.getpid()):
            namespace = os.readlink("/proc/self/ns/pid")
            return f"{boot.read().strip()} {namespace} {socket.gethostname()}"
    return None


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None once it has ended."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
        return None if fields[0] in (b"Z", b"X") else fields[19].decode()
    return None


def _is_here(holder: Document) -> bool:
    return holder["machine"] is not None and holder["machine"] == _machine()


def _has_ended(holder: Document) -> bool:
    if holder["pid"] == os.getpid():
        return holder["token"] not in _held_here
    if holder["user"] != os.geteuid() and not os.path.exists("/proc/1/stat"):
        return False  # /proc hides other users' processes here
    return bool(_start_time(holder["pid"]) != holder["started"])


async def _needs_no_owner() -> None:
    pass


def beat_of(lease_file: str) -> str:
    """A file apart, since writing the lease again would bring a revoked one back."""
    return lease_file.removesuffix(".json") + ".beat"


@dataclass
class Lease:
    """Plain data, so that a task can check it wherever it runs."""

    area: str
    folder: str
    owns: tuple[str, ...] | None
    job: str
    attempt: int
    token: str
    lacks_conditions: bool = False
    """Whether the store refuses conditional writes. The lease's file tells: it has no rival, and is
    small, whereas a store may refuse a large one by hanging up."""

    @property
    def location(self) -> str:
        return locations.join(self.area, f"claim-{self.token}.json")

    @property
    def confirm(self) -> Confirm | None:
        return None if self.lacks_conditions else self.verify

    async def acquire(
        self,
        make_area: Callable[[], Awaitable[None]],
        area_files: Callable[[], Awaitable[Iterable[FileInfo]]],
    ) -> None:
        """`area_files` lists its area and all that may compete. Call `release` even if it fails."""
        _held_here.add(self.token)
        own = asdict(self) | {
            "host": socket.gethostname(),
            "machine": _machine(),
            "user": os.geteuid(),
        }
        own |= {"pid": os.getpid(), "started": _start_time(os.getpid())}
        probe = _needs_no_owner if locations.is_url(self.area) else None
        first_beats: dict[str, float | None] = {}
        for turn in itertools.count(1):
            began = time.monotonic()
            try:
                await make_area()
                self.lacks_conditions = await documents.write(self.location, own, probe)
            except StorageError as error:
                if turn >= _MOST_TURNS or not isinstance(error.__cause__, FileNotFoundError):
                    raise
                continue  # a job that was ending has removed the empty area, or its parents
            if (rival := await self._find_rival(await area_files())) is None:
                return
            holder, beat = rival
            # One that does not beat yet may be about to step back, as this one does. Whether a
            # job on another machine lives shows only in its beat, so a silent one is waited out.
            has_moved = first_beats.setdefault(holder["token"], beat) != beat
            if has_moved or (_is_here(holder) and (beat or turn >= _MOST_TURNS)):
                raise self._refusal(holder)
            await storage.delete([self.location])
            longest = max(time.monotonic() - began, 0.1) * min(turn, _MOST_TURNS)
            await asyncio.sleep(random.uniform(longest / 5, longest))

    async def _find_rival(self, found: Iterable[FileInfo]) -> tuple[Document, float | None] | None:
        """Revoke the leases in the way, or return the holder and last beat of one that stands."""
        files = {file.location: file for file in found}
        if (own := files.pop(self.location, None)) is None:
            raise self.lost()
        for location, file in files.items():
            if not areas.matches(locations.name(location), FILES):
                continue
            if (holder := await documents.read(file)) is None:
                if await storage.stat(location) != file:
                    continue  # it has stepped back, and will see this one if it returns
            elif not self._competes_with(holder, locations.parent(location)):
                continue
            elif not self._succeeds(holder):
                beat = files.get(beat_of(location))
                # Both times are the store's, so the hosts' clocks need not agree.
                if own.modified - (beat or file).modified < LEASE_SECONDS:
                    return holder, beat.modified if beat else None
            await storage.delete([location])
        return None

    def _competes_with(self, holder: Document, area: str) -> bool:
        return area == self.area or areas.overlaps(area, holder["owns"], self.folder, self.owns)

    def _succeeds(self, holder: Document) -> bool:
        is_earlier_self = holder["job"] == self.job and holder["attempt"] <= self.attempt
        return is_earlier_self or (_is_here(holder) and _has_ended(holder))

    def _refusal(self, holder: Document) -> TakenError:
        writing = "" if holder["folder"] == self.folder else f", writing {holder['folder']}"
        return TakenError(
            f"{self.folder} is taken by another job ({holder['job']}, process {holder['pid']} "
            f"on {holder['host']}{writing}); wait for it, cancel it, or choose another destination"
        )

    def lost(self) -> TakenOverError:
        return TakenOverError(
            f"this job no longer owns {self.folder}: another has taken it over, "
            "or its hidden work folder was removed"
        )

    async def keep_alive(self) -> None:
        """Runs until it is cancelled."""
        while True:
            with suppress(StorageError):
                if await self.is_held():
                    await documents.write(beat_of(self.location), {})
            await asyncio.sleep(BEAT_SECONDS)

    async def is_held(self) -> bool:
        return await storage.stat(self.location) is not None

    async def verify(self) -> None:
        if not await self.is_held():
            raise self.lost()

    async def write(self, name: str, document: Document) -> None:
        """Write a file of the area, and take it back if the lease was lost meanwhile."""
        location = locations.join(self.area, name)
        await documents.write(location, {**document, "token": self.token}, self.confirm)
        if not await self.is_held():
            found = await documents.read(await storage.stat(location))
            if found and found.get("token") == self.token:
                await storage.delete([location])
            raise self.lost()

    async def release(self) -> None:
        try:
            await storage.delete([self.location])
        finally:
            _held_here.discard(self.token)
