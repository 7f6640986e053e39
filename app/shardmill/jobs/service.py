"""What the API asks of the daemon, in terms of jobs and free of HTTP."""

import asyncio
import hashlib
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from shardmill.jobs.chores import surviving
from shardmill.jobs.confinement import Confinement
from shardmill.jobs.finding import JobFilter
from shardmill.jobs.job_view import ACTIVE, Record, new_record, request_fields
from shardmill.jobs.logs import log
from shardmill.jobs.long_polls import LongPolls
from shardmill.jobs.metrics import Metrics
from shardmill.jobs.readiness import Readiness
from shardmill.jobs.refusals import (
    BusyError,
    ConflictError,
    NoSuchJobError,
    StoreUnavailableError,
)
from shardmill.jobs.scheduler import Scheduler
from shardmill.jobs.store import ID_LENGTH, JobStore
from shardmill.jobs.submission import Submission, load_request, refuse_credentials
from shardmill_workers.watch.request import WatchRequest

_PREFIX = re.compile(f"[0-9a-f]{{1,{ID_LENGTH}}}")
_SWEEP_SECONDS = 0.2
_CANCEL_SECONDS = 2.0


def version(record: Record) -> str:
    """Changes with anything of note in a job; its rate and ETA drift, and count once they stop."""
    progress = record["progress"]
    facts = (
        [record[name] for name in ("state", "attempts", "cancel_requested", "finished_at")],
        [progress[name] for name in ("phase", "done", "total", "counters")],
        progress["rate"] > 0 and record["state"] == "running",
        [len(record[name]) for name in ("warnings", "phases")],
        record.get("watch_steps") and (record["watch_steps"], record["warnings"]),
    )
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def has_finished(record: Record) -> bool:
    return record["state"] not in ACTIVE


class JobService:
    def __init__(
        self,
        store: JobStore,
        scheduler: Scheduler,
        confinement: Confinement,
        polls: LongPolls,
        metrics: Metrics,
    ) -> None:
        self.store = store
        self.metrics = metrics
        self.readiness = Readiness(store)
        self.is_stopping = False
        self.watch_news = asyncio.Event()
        """Set when a watch may have been queued or cancelled."""
        self._scheduler = scheduler
        self._confinement = confinement
        self._polls = polls
        metrics.waiting_polls.set_function(lambda: polls.waiting)

    async def submit(
        self, submission: Submission, key: str | None, parent: str | None = None
    ) -> tuple[Record, bool]:
        """Return the job, and whether it is new."""
        asked, priority, labels = submission
        refuse_credentials({**request_fields(asked), "labels": labels})
        request, output = await asyncio.to_thread(self._confinement.admit, asked)
        record = new_record(uuid.uuid4().hex, request_fields(request), priority)
        record |= {"labels": labels, "parent": parent}
        try:
            record, is_new = await self.store.add(record, output, key)
        except StoreUnavailableError as error:
            self.readiness.note(error)
            raise
        if is_new:
            self.readiness.note(None)
            log.info("queued %s", record["kind"], extra={"job_id": record["id"]})
            self._announce(record)
        return self._freshen(record), is_new

    async def identify(self, prefix: str) -> str:
        """The whole id that a caller's text stands for. The other methods take only those."""
        if not _PREFIX.fullmatch(prefix):
            raise NoSuchJobError(prefix)
        found = [prefix] if len(prefix) == ID_LENGTH else await self.store.ids_starting(prefix, 2)
        if not found:
            raise NoSuchJobError(prefix)
        if len(found) > 1:
            raise ConflictError(
                f"several ids start with {prefix}, such as {' and '.join(found)}; give more of one"
            )
        return found[0]

    async def get(self, job_id: str) -> Record:
        attempt = self._scheduler.running.get(job_id)
        # One that is stopping may have lost the job, which only the database knows.
        if attempt and not attempt.is_stopping:
            return attempt.record()
        return self._freshen(await self.store.get(job_id))

    async def page(
        self, wanted: JobFilter, before: int | None, limit: int
    ) -> tuple[list[Record], int | None]:
        """Return some jobs, and the `before` of the next page."""
        records = await self.store.page(wanted, before, limit + 1)
        following = records[limit - 1]["seq"] if len(records) > limit else None
        return [self._freshen(record) for record in records[:limit]], following

    def _freshen(self, record: Record) -> Record:
        attempt = self._scheduler.running.get(record["id"])
        is_ours = attempt and attempt.claim["attempts"] == record["attempts"]
        return attempt.record() if attempt and is_ours and record["state"] == "running" else record

    async def wait(self, job_id: str, is_news: Callable[[Record], bool], seconds: float) -> Record:
        """Return the job as soon as `is_news` says so, or as it is when the time is up."""
        record = await self.get(job_id)
        if seconds <= 0 or is_news(record) or self.is_stopping:
            return record
        with self._polls.follow(job_id, is_news) as poll, suppress(TimeoutError):
            # It may have changed while it was read.
            if job_id not in self._scheduler.running:
                self._polls.notify(job_id)
            async with asyncio.timeout(seconds):
                if news := await poll.answer:
                    return news
        return await self.get(job_id)

    async def cancel(self, job_id: str) -> Record:
        record = await self.get(job_id)
        # First, so that a slow disk under the database does not hold the cancel up.
        if attempt := self._scheduler.running.get(job_id):
            attempt.cancel()
        elif has_finished(record):
            if record["state"] == "cancelled":
                return record
            raise ConflictError(f"job {job_id} has already {record['state']}")
        log.info("cancel requested", extra={"job_id": job_id})
        changed = await self.store.request_cancel(job_id)
        if changed and has_finished(changed):
            self.metrics.job_ended(changed, None)
        self._announce(record)
        with suppress(BusyError):
            return await self.wait(job_id, has_finished, _CANCEL_SECONDS)
        return await self.get(job_id)

    async def retry(self, job_id: str) -> Record:
        record = await self.get(job_id)
        if "request" in record.get("damaged", ()):
            raise ConflictError(f"the stored request of job {job_id} is damaged; submit it again")
        request = load_request(record["request"])
        _, output = await asyncio.to_thread(self._confinement.admit, request)
        record = await self.store.retry(job_id, output)
        log.info("queued again", extra={"job_id": job_id})
        self._announce(record)
        return record

    async def delete(self, job_id: str) -> None:
        await self.get(job_id)
        await self.store.delete(job_id)
        log.info("deleted", extra={"job_id": job_id})
        self._polls.notify(job_id)

    def _announce(self, record: Record) -> None:
        self._polls.notify(record["id"])
        self._scheduler.wake()
        if record["kind"] == WatchRequest.kind:
            self.watch_news.set()

    def stop_waiting(self) -> None:
        self.is_stopping = True
        for polls in self._polls.by_job.values():
            for poll in polls:
                poll.offer(None)

    async def answer_polls_forever(self) -> None:
        """Answer long polls. A job is read once for them all, and only if it may have changed."""
        seen: dict[str, int] = {}
        sweep_at = 0.0
        while True:
            changed = await self._polls.changes(max(sweep_at - time.monotonic(), 0))
            with surviving("answering long polls"):
                if time.monotonic() >= sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    polled, before, seen = set(self._polls.by_job), seen, {}
                    if elsewhere := polled - self._scheduler.running.keys():
                        seen = await self.store.revisions(elsewhere)
                    changed |= {each for each in polled if seen.get(each, -1) != before.get(each)}
                for job_id in changed:
                    await self._answer_polls(job_id)

    async def _answer_polls(self, job_id: str) -> None:
        # Not those that come during the read: they may have seen something newer.
        if polls := list(self._polls.by_job.get(job_id, ())):
            try:
                record = await self.get(job_id)
            except (NoSuchJobError, StoreUnavailableError):
                record = None
            for poll in polls:
                poll.offer(record)

    async def expire_forever(self, age_seconds: float) -> None:
        while True:
            with surviving("expiring jobs"):
                if count := await self.store.expire(age_seconds):
                    log.info("expired %d finished jobs", count)
                if count := await self.store.outbox.expire(age_seconds):
                    log.warning("gave up %d notices that no webhook took", count)
            await asyncio.sleep(min(max(age_seconds / 2, 0.5), 600))
