"""The tasks that have finished, so that a job taken up again can skip them.

A task is entered only after its files are durable, so losing an entry costs time and nothing else.
Blob stores cannot append, so the journal is a folder of small segments.
"""

import asyncio
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, map_bounded
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import documents
from shardmill_workers.pipeline.lease import Lease, TakenOverError
from shardmill_workers.pipeline.written import Written
from shardmill_workers.storage import locations

_SHORTEST_PAUSE_SECONDS = 0.1
_PAUSE_BETWEEN_SYNCS_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0


class FinishedTask(NamedTuple):
    phase: str
    division: str
    """Tells how the phase was cut into tasks. Under another cut, the same id is other work."""
    task: str
    result: Any
    written: Written
    counters: dict[str, int]


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _entries_of(segment: documents.Document) -> list[FinishedTask]:
    try:
        return [FinishedTask(**entry) for entry in segment["tasks"]]
    except (KeyError, TypeError):
        return []


async def read_entries(files: Iterable[storage.FileInfo]) -> list[FinishedTask]:
    segments = await map_bounded(documents.read, files, 16)
    return [entry for segment in segments if segment for entry in _entries_of(segment)]


class Journal:
    def __init__(
        self, folder: str, lease: Lease, sync_disk: Callable[[], Awaitable[None]] | None
    ) -> None:
        """`sync_disk` makes the tasks' files durable, if the tasks do not."""
        self._folder, self._lease, self._sync_disk = folder, lease, sync_disk
        self._shortest_pause = (
            _PAUSE_BETWEEN_SYNCS_SECONDS if sync_disk else _SHORTEST_PAUSE_SECONDS
        )
        self._earlier: dict[tuple[str, str, str], FinishedTask] = {}
        self._failed_sync: StorageError | None = None
        self._waiting: list[FinishedTask] = []
        self._saving: asyncio.Task[None] | None = None
        self._opened_at = time.monotonic()

    async def load(self, sizes: Mapping[str, int]) -> None:
        """Keep the entries whose files are all there; `sizes` is keyed as `Written` is."""
        files = (await storage.list_folder(self._folder)).files
        entries = await read_entries(files)
        sound = [
            entry
            for entry in entries
            if all(sizes.get(name, -1) >= end for name, end in entry.written.items())
        ]
        self._earlier = {(entry.phase, entry.division, entry.task): entry for entry in sound}
        if len(sound) < len(entries):
            # Another task may grow a lost file again, which would make its entry look sound.
            await self._write(sound)
            await storage.delete([file.location for file in files])

    def take(self, phase: str, division: str, task: str) -> FinishedTask | None:
        return self._earlier.pop((phase, division, task), None)

    def add(self, entry: FinishedTask) -> None:
        if self._failed_sync is not None:  # or the job would learn of it only at its commit
            raise self._failed_sync
        if _survives_json(entry.result):
            self._waiting.append(entry)
            if self._saving is None or self._saving.done():
                self._saving = asyncio.create_task(self._save_soon())

    async def _save_soon(self) -> None:
        with suppress(StorageError, TakenOverError):  # a task or the commit will meet the same
            while self._waiting:
                # A crash then loses a hundredth of the work, and a long job makes few segments.
                pause = (time.monotonic() - self._opened_at) / 100
                await asyncio.sleep(min(max(pause, self._shortest_pause), _LONGEST_PAUSE_SECONDS))
                await self.save()

    async def save(self) -> None:
        if count := len(self._waiting):
            if self._sync_disk is not None:
                try:
                    await self._sync_disk()
                except StorageError as error:
                    self._failed_sync = error
                    raise
            await self._write(self._waiting[:count])
            del self._waiting[:count]

    async def _write(self, entries: list[FinishedTask]) -> None:
        await self._lease.verify()
        segment = locations.join(self._folder, f"{uuid.uuid4().hex}.json")
        await documents.write(segment, {"tasks": [entry._asdict() for entry in entries]})

    async def stop(self) -> None:
        if self._saving is not None:
            await cancel_and_wait([self._saving])
