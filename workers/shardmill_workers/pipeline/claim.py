"""Which job may write a destination.

A job puts a file of its own in its work area and then looks for other jobs' files. Of two that
start together at least one sees the other, so no lock and no conditional write is needed.
"""

import asyncio
import os
import random
import socket
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, map_bounded
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline import areas, documents
from shardmill_workers.storage import locations

LEASE_SECONDS = 30.0
BEAT_SECONDS = 3.0
_MOST_ROUNDS = 8

_held_here: set[str] = set()


class TakenError(ShardmillError):
    """Another live job owns the destination."""


class TakenOverError(ShardmillError):
    """This job no longer owns its destination, and must leave it alone."""


def taken_over(folder: str) -> TakenOverError:
    return TakenOverError(
        f"this job no longer owns {folder}: another has taken it over, "
        "or its hidden work folder was removed"
    )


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


def _has_ended(owner: documents.Document) -> bool:
    if owner["machine"] is None or owner["machine"] != _machine():
        return False
    if owner["pid"] == os.getpid():
        return owner["token"] not in _held_here
    if owner["user"] != os.geteuid() and not os.path.exists("/proc/1/stat"):
        return False  # /proc hides other users' processes here
    return bool(_start_time(owner["pid"]) != owner["started"])


def _share_names(first: Sequence[str] | None, second: Sequence[str] | None) -> bool:
    if first is None or second is None:
        return True
    pairs = ((first, second), (second, first))
    return any(a in other or areas.matches(a, other) for own, other in pairs for a in own)


class _Rival(NamedTuple):
    owner: documents.Document
    last_sign: float
    has_begun: bool

    @property
    def is_remote(self) -> bool:
        return self.owner["machine"] is None or self.owner["machine"] != _machine()


class Claim:
    def __init__(
        self, area: str, folder: str, owns: Sequence[str] | None, job: str, attempt: int
    ) -> None:
        self.token = uuid.uuid4().hex
        self.location = locations.join(area, f"claim-{self.token}.json")
        self.beat_location = _beat_of(self.location)
        self._area, self._folder, self._owns = area, folder, owns
        self._job, self._attempt = job, attempt
        self._beating: asyncio.Task[None] | None = None

    async def acquire(
        self,
        make_area: Callable[[], Awaitable[None]],
        other_areas: Callable[[], Awaitable[list[str]]],
    ) -> None:
        """Call `release` afterwards, even if this fails."""
        _held_here.add(self.token)
        first = rival = await self._contend(make_area, other_areas)
        # Whether a job on another machine lives shows only in its beat. A command that is run
        # again after its node or container died waits here for the old claim to lapse.
        while rival and first and rival.is_remote and rival.last_sign == first.last_sign:
            await storage.delete([self.location])
            await asyncio.sleep(BEAT_SECONDS / 5)
            rival = await self._contend(make_area, other_areas)
        if rival is not None:
            raise self._refusal(rival.owner)

    async def _contend(
        self,
        make_area: Callable[[], Awaitable[None]],
        other_areas: Callable[[], Awaitable[list[str]]],
    ) -> _Rival | None:
        """Return the job that is in the way. Jobs that start together step back in turn."""
        rival = None
        for round_number in range(_MOST_ROUNDS):
            is_last = round_number == _MOST_ROUNDS - 1
            await make_area()
            try:
                await documents.write(self.location, self._description())
            except StorageError as error:
                if is_last or not isinstance(error.__cause__, FileNotFoundError):
                    raise
                continue  # a job that was ending has removed the empty area
            rival = await self._find_rival(await other_areas())
            if rival is None or rival.has_begun or is_last:
                break
            await storage.delete([self.location])
            await asyncio.sleep(random.uniform(0.02, 0.1) * (round_number + 1))
        return rival

    def _description(self) -> documents.Document:
        return {
            "token": self.token,
            "job": self._job,
            "attempt": self._attempt,
            "folder": self._folder,
            "owns": self._owns,
            "host": socket.gethostname(),
            "machine": _machine(),
            "user": os.geteuid(),
            "pid": os.getpid(),
            "started": _start_time(os.getpid()),
        }

    async def _find_rival(self, other_areas: Sequence[str]) -> _Rival | None:
        async def files_of(area: str) -> list[storage.FileInfo]:
            try:
                return (await storage.list_folder(area)).files
            except StorageError:
                if area == self._area:
                    raise
                return []  # above the roots, or closed to this user

        listings = await map_bounded(files_of, {self._area, *other_areas}, 16)
        files = {file.location: file for listing in listings for file in listing}
        if (own := files.pop(self.location, None)) is None:
            raise taken_over(self._folder)
        for location, file in files.items():
            if not areas.matches(locations.name(location), ["claim-*.json"]):
                continue
            owner = await documents.read(file)
            if owner and not self._competes_with(owner, locations.parent(location)):
                continue
            beat = files.get(_beat_of(location))
            # Both times are the store's, so the hosts' clocks need not agree.
            last_sign = (beat or file).modified
            is_fresh = own.modified - last_sign < LEASE_SECONDS
            if owner and is_fresh and not self._succeeds(owner):
                return _Rival(owner, last_sign, beat is not None)
            await storage.delete([location])
        return None

    def _competes_with(self, owner: documents.Document, area: str) -> bool:
        """Judged by where its area lies: another host may know a folder by another path."""
        if area == self._area:
            return True
        if locations.parent(area) == self._folder and areas.is_inside_name(locations.name(area)):
            return _share_names(owner["owns"], self._owns)
        if locations.is_within(area, self._folder):
            return areas.is_owned(locations.relative(area, self._folder), self._owns)
        return True

    def _succeeds(self, owner: documents.Document) -> bool:
        is_earlier_self = owner["job"] == self._job and owner["attempt"] <= self._attempt
        return is_earlier_self or _has_ended(owner)

    def _refusal(self, owner: documents.Document) -> TakenError:
        writing = "" if owner["folder"] == self._folder else f", writing {owner['folder']}"
        return TakenError(
            f"{self._folder} is taken by another job ({owner['job']}, process {owner['pid']} "
            f"on {owner['host']}{writing}); wait for it, cancel it, or choose another destination"
        )

    def keep_alive(self) -> None:
        async def beat() -> None:
            while True:
                with suppress(StorageError):
                    if await self.is_held():
                        await documents.write(self.beat_location, {})
                await asyncio.sleep(BEAT_SECONDS)

        self._beating = self._beating or asyncio.create_task(beat())

    async def is_held(self) -> bool:
        return await storage.stat(self.location) is not None

    async def verify(self) -> None:
        if not await self.is_held():
            raise taken_over(self._folder)

    async def write(self, name: str, document: documents.Document) -> None:
        """Write a file of the area, and take it back if the claim was lost meanwhile."""
        location = locations.join(self._area, name)
        await documents.write(location, {**document, "token": self.token}, durable=True)
        if not await self.is_held():
            found = await documents.read(await storage.stat(location))
            if found and found.get("token") == self.token:
                await storage.delete([location])
            raise taken_over(self._folder)

    async def stop_beating(self) -> None:
        if self._beating is not None:
            await cancel_and_wait([self._beating])

    async def release(self) -> None:
        try:
            await self.stop_beating()
            await storage.delete([self.location])
        finally:
            _held_here.discard(self.token)


def _beat_of(claim: str) -> str:
    """A file apart, since writing the claim again would bring a revoked one back."""
    return claim.removesuffix(".json") + ".beat"
