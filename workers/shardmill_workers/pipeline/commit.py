"""A job's hold on its destination, from the lease to the commit, or to the removal of its work."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, uninterrupted
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline import areas, local_places, pointers
from shardmill_workers.pipeline.committer import RECORD, Committer, marker_rank
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.journal import Journal
from shardmill_workers.pipeline.lease import FILES, Lease, TakenOverError, beat_of
from shardmill_workers.pipeline.leftovers import destination_of, read_state
from shardmill_workers.pipeline.local_committer import LocalCommitter
from shardmill_workers.pipeline.plan import Destination, Pointer, Staging
from shardmill_workers.pipeline.written import TaskGuard, Written
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import has_doubtful_uploads

_LAST_SAVE_SECONDS = 5.0
_RELEASE_SECONDS = 5.0
_CLOCK_SLACK_SECONDS = 5.0


def _pointers_of(record: Document) -> list[Pointer]:
    return [Pointer(*fields) for fields in record["pointers"]]


def _kind_of_committer(area: str) -> type[Committer]:
    if not locations.is_url(area):
        return LocalCommitter
    from shardmill_workers.pipeline.blob_committer import BlobCommitter

    return BlobCommitter


class Publication:
    """Made by `claimed`. Left as it is, its work stays for a later attempt to resume."""

    staging: Staging
    new_guard: Callable[[], TaskGuard]
    journal: Journal | None = None

    def __init__(self, destination: Destination, area: str, control: JobControl) -> None:
        self._destination, self._area, self._control = destination, area, control
        holder = control.id, control.attempt, uuid.uuid4().hex
        self._lease = Lease(area, destination.folder, destination.owns, *holder)
        self._committer = _kind_of_committer(area)(destination, self._lease, control.warn)
        self._waited = time.time() - control.asked_at if control.asked_at else 0.0
        self._beating: list[asyncio.Task[None]] = []
        self._state: Document | None = None
        self._record: Document | None = None
        self._is_cleared = False
        self.has_begun = False
        """Whether the work in the area is this attempt's, to remove if it fails."""
        self.has_lost_workers = False

    @property
    def _stage(self) -> str:
        assert self._state is not None
        return locations.join(self._area, self._state["stage"])

    def _keep_alive(self) -> None:
        self._beating = self._beating or [asyncio.create_task(self._lease.keep_alive())]

    async def _stop_journal(self) -> None:
        if self.journal is not None:
            await self.journal.stop()

    async def acquire(self) -> None:
        await self._lease.acquire(self._committer.make_area, self._committer.area_files)
        self._state = None if self._committer.is_area_new else await read_state(self._area)
        self._record = await self._committer.seize(self._state)
        self._is_cleared = self._state is None

    def belongs_to_job(self) -> bool:
        return self._state is not None and bool(self._state["job"] == self._control.id)

    def _has_plan(self, fingerprint: str) -> bool:
        return bool(fingerprint and self._state and self._state["fingerprint"] == fingerprint)

    def has_plan_or_job(self, fingerprint: str) -> bool:
        return self.belongs_to_job() or self._has_plan(fingerprint)

    async def finish_other_commit(self) -> bool:
        """Complete another job's commit, on that job's terms. One that fails is left to undo."""
        if self._state is not None:
            self._committer.destination = destination_of(self._state, self._destination.folder)
        try:
            if is_finished := await self.finish_commit() is not None:
                self._control.asked_at = None  # that output only looks new
            return is_finished
        except ShardmillError:
            return False
        finally:
            self._committer.destination, self.has_begun = self._destination, False

    async def finish_commit(self) -> Document | None:
        """Complete a commit that was interrupted, and return its record."""
        if (record := self._record) is None:
            return None
        self.has_begun = True
        self._keep_alive()
        if not await self._committer.finish_commit(self._stage, record):
            return None
        await self._write_pointers(record)
        return record

    async def prepare(self, fingerprint: str, *, on_one_machine: bool) -> None:
        resumed = self._state if self._has_plan(fingerprint) and self._record is None else None
        if resumed and not await self._committer.may_resume(resumed):
            resumed = None
        if self._state and not resumed:
            await self._withdraw()
            self._is_cleared = True
        self.has_begun = resumed is not None
        surveyed = await self._committer.survey(resumed)
        await self._spare_newer_output()
        await pointers.require_writable(self._destination.pointers)
        state = {
            "job": self._control.id,
            "fingerprint": fingerprint,
            "stage": resumed["stage"] if resumed else uuid.uuid4().hex,
            "overwrite": self._destination.overwrite,
            "markers": self._destination.markers,
            "owns": self._destination.owns,
            **surveyed,
        }
        if not resumed and not self._committer.is_area_new:
            await self._remove_entries()
        self._state, self._is_cleared, self.has_begun = state, False, True
        self.has_lost_workers = resumed is not None
        await self._lease.write(areas.STATE, state)
        if self._lease.lacks_conditions:
            self._control.warn(
                f"{self._destination.folder} takes no conditional writes, so a late upload of a "
                "job that was taken over could replace a file; start no other job for it meanwhile"
            )
        self._keep_alive()
        self.staging = await self._committer.open_stage(self._stage)
        sync_disk = await self._committer.take_over_syncing() if on_one_machine else None
        self.new_guard = partial(TaskGuard, self._lease, bool(sync_disk))
        if fingerprint:
            self.journal = Journal(locations.join(self._stage, "journal"), self._lease, sync_disk)
            if resumed:
                await self.journal.load(await self._committer.sizes(self._stage))

    async def _spare_newer_output(self) -> None:
        """A job that a restored backup has brought back must not undo the jobs that followed it.

        Two ages are compared, so the store's clock need not agree with the daemon's.
        """
        folder, markers = self._destination.folder, self._destination.markers
        marker = next((n for n in self._committer.in_the_way if marker_rank(n, markers)), None)
        if marker is None or (waited := self._waited - _CLOCK_SLACK_SECONDS) <= 0:
            return
        old, now = await asyncio.gather(
            storage.stat(locations.join(folder, marker)), storage.stat(self._lease.location)
        )
        if old and now and old.size and 0 <= now.modified - old.modified < waited:
            raise ShardmillError(
                f"the output in {folder} was written after this job was submitted, so it is kept; "
                "submit a new job to replace it"
            )

    async def announce(self, names: Sequence[str]) -> None:
        await self._committer.announce(self._stage, names)

    async def preview(self, fingerprint: str) -> Sequence[str]:
        """Without a lease: refuse what `prepare` would, and return the files that would go."""
        self._state = await read_state(self._area)
        await self._committer.survey(self._state if self._has_plan(fingerprint) else None)
        await pointers.require_writable(self._destination.pointers)
        return self._committer.in_the_way

    async def commit(self, written: Written, record: Document) -> None:
        await self._stop_journal()
        if self.has_lost_workers or has_doubtful_uploads():
            await self._lease.verify()
            await self._committer.abort_uploads()
        record = {**record, "pointers": self._destination.pointers}
        await self._committer.commit(self._stage, written, record)
        await self._write_pointers(record)

    async def _write_pointers(self, record: Document) -> None:
        if record["pointers"]:
            await self._lease.verify()
            await pointers.write_pointers(_pointers_of(record), self._stage, self._control.warn)

    async def _withdraw(self) -> None:
        if self._state is not None:
            if self._record is not None:
                await pointers.remove_temporaries(_pointers_of(self._record), self._stage)
            await self._committer.withdraw(self._state)
            self._record = None

    async def discard(self) -> None:
        """Remove all that an unfinished job wrote. An output that is wholly in place stays."""
        await self._stop_journal()
        await self._lease.verify()
        await self._withdraw()
        self.end()

    def end(self) -> None:
        """Have the work area removed on leaving."""
        self._is_cleared = True

    async def _remove_entries(self) -> None:
        """Empty the area, but for leases, in an order that is safe to interrupt."""
        entries = await areas.entries(self._area)
        steps: list[list[str]] = [[], [], []]
        for entry in entries:
            name = locations.relative(entry, self._area)
            if not areas.matches(name, FILES):
                is_record = name == RECORD or name.startswith("commit-")
                steps[2 if is_record else 1 if name == areas.STATE else 0].append(entry)
        if any(steps) and self._lease.location not in entries:
            raise self._lease.lost()
        for step in steps:
            await areas.remove(step)

    async def _leave(self) -> None:
        try:
            await asyncio.gather(self._stop_journal(), cancel_and_wait(self._beating))
            if self._is_cleared:
                await self._remove_entries()
            elif self.has_begun:
                with suppress(TimeoutError):  # the work stays resumable, less its last tasks
                    async with asyncio.timeout(_LAST_SAVE_SECONDS):
                        await self._set_aside()
        finally:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._lease.release()
            await self._committer.leave()

    async def _set_aside(self) -> None:
        if await self._lease.is_held():
            if self.journal is not None:
                await self.journal.save()
            return
        # The new owner may have finished, and a late task of this one made the stage again.
        state = await read_state(self._area)
        if state is None or state["stage"] != locations.name(self._stage):
            stale = [self._stage, beat_of(self._lease.location)]
            entries = await areas.entries(self._area)
            await areas.remove(
                [e for e in entries if any(locations.is_within(e, s) for s in stale)]
            )

    async def leave(self, *, quietly: bool) -> None:
        try:
            await uninterrupted(self._leave())
        except (ShardmillError, TimeoutError) as error:
            if not quietly and not isinstance(error, TakenOverError):
                cause = str(error) or "the store does not answer"
                self._control.warn(f"{self._area} was left behind and can be removed: {cause}")


async def unclaimed(
    destination: Destination, control: JobControl, area: str | None = None
) -> Publication:
    if locations.is_url(destination.folder):
        area = area or areas.inside(destination.folder, destination.owns)
    elif area is None:
        folder = await asyncio.to_thread(locations.resolve, destination.folder)
        destination = dataclasses.replace(destination, folder=folder)
        area = await asyncio.to_thread(local_places.choose_area, destination)
    return Publication(destination, area, control)


@asynccontextmanager
async def claimed(
    destination: Destination, control: JobControl, area: str | None = None
) -> AsyncIterator[Publication]:
    publication = await unclaimed(destination, control, area)
    is_acquired = False
    try:
        await publication.acquire()
        is_acquired = True
        yield publication
    finally:
        await publication.leave(quietly=not is_acquired)
