"""What users do to stored jobs: add, read, cancel, retry and delete them."""

import os
import uuid
from collections.abc import Collection
from urllib.parse import quote

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from shardmill.jobs.damage import salvaged
from shardmill.jobs.database import Database, first
from shardmill.jobs.finding import JobFilter, page_query, term_rows
from shardmill.jobs.job_view import ACTIVE, Record, new_record, not_started
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.refusals import BusyError, ConflictError, InvalidError, NoSuchJobError
from shardmill.jobs.tables import job_terms, jobs

ID_LENGTH = 32

_NEWEST = (1 << 63) - 1
_BY_ID = sa.select(jobs).where(jobs.c.id == sa.bindparam("job_id"))
_EXPIRY_BATCH = 500
_EXTRAS = ("priority", "labels", "parent")


def change(*conditions: sa.ColumnElement[bool]) -> sa.Update:
    return sa.update(jobs).where(*conditions).values(revision=jobs.c.revision + 1)


def _output_key(location: str | None) -> str | None:
    return location and quote(os.fsencode(location.rstrip("/") + "/"), safe="/:")


async def _insert(connection: AsyncConnection, values: Record) -> None:
    seq = (await connection.execute(sa.insert(jobs).returning(jobs.c.seq), values)).scalar_one()
    if rows := term_rows(seq, values["request"], values["labels"]):
        await connection.execute(sa.insert(job_terms), rows)


async def _delete(connection: AsyncConnection, *conditions: sa.ColumnElement[bool]) -> int:
    gone = list(await connection.scalars(sa.delete(jobs).where(*conditions).returning(jobs.c.seq)))
    # Terms that a crash leaves here find nothing, since no `seq` is used again.
    await connection.execute(sa.delete(job_terms).where(job_terms.c.seq.in_(gone)))
    return len(gone)


class JobStore:
    def __init__(self, database: Database, outbox: Outbox, most_queued: int) -> None:
        self._database = database
        self.outbox = outbox
        self._most_queued = most_queued

    async def add(self, record: Record, output: str | None, key: str | None) -> tuple[Record, bool]:
        """Return the job, and whether it is new: a known idempotency key gives the old one."""
        async with self._database.exclusive() as connection:
            if key and (
                old := await first(connection, sa.select(jobs).where(jobs.c.idempotency_key == key))
            ):
                # Fields that a later release added are not in the old request.
                asked = {name: record["request"].get(name) for name in old["request"]}
                if old["request"] != asked or any(old[name] != record[name] for name in _EXTRAS):
                    raise InvalidError(
                        f"this Idempotency-Key belongs to job {old['id']}, which was a different "
                        "request; use a new key"
                    )
                return old, False
            await self._admit(connection, output)
            values = {**record, "output": _output_key(output), "idempotency_key": key}
            await _insert(connection, values)
        return record, True

    async def rehearse(self) -> None:
        """Store a job, and delete it before anyone sees it. This fails as a submission would."""
        record = new_record(uuid.uuid4().hex, {"kind": "rehearsal", "source": "/"}, 0)
        async with self._database.exclusive() as connection:
            await self._database.require_lasting()
            await _insert(connection, record)
            await _delete(connection, jobs.c.id == record["id"])

    async def _admit(self, connection: AsyncConnection, output: str | None) -> None:
        await self._database.require_lasting()
        if key := _output_key(output):
            rival = await connection.scalar(
                sa.select(jobs.c.id)
                .where(
                    jobs.c.state.in_(ACTIVE),
                    (sa.func.substr(jobs.c.output, 1, len(key)) == key)
                    | (sa.func.substr(key, 1, sa.func.length(jobs.c.output)) == jobs.c.output),
                )
                .limit(1)
            )
            if rival:
                detail = (
                    f"the destination {output} is taken by job {rival}; wait for that job, "
                    "cancel it, or choose another destination"
                )
                raise ConflictError(detail, [("destination", detail)])
        queued = await connection.scalar(sa.select(sa.func.count()).where(jobs.c.state == "queued"))
        if (queued or 0) >= self._most_queued:
            raise BusyError(f"the queue is full ({self._most_queued:,} jobs); try again later")

    async def get(self, job_id: str) -> Record:
        if found := await self._database.fetch(_BY_ID, job_id=job_id):
            return salvaged(found[0])
        raise NoSuchJobError(job_id)

    async def id_of_key(self, key: str) -> str | None:
        rows = await self._database.fetch(sa.select(jobs.c.id).where(jobs.c.idempotency_key == key))
        return rows[0]["id"] if rows else None

    async def ids_starting(self, prefix: str, limit: int) -> list[str]:
        between = jobs.c.id.between(prefix.ljust(ID_LENGTH, "0"), prefix.ljust(ID_LENGTH, "f"))
        query = sa.select(jobs.c.id).where(between, jobs.c.id.startswith(prefix)).limit(limit)
        return [row["id"] for row in await self._database.fetch(query)]

    async def page(self, wanted: JobFilter, before: int | None, limit: int) -> list[Record]:
        """The newest jobs whose `seq` is below `before`, without their large columns."""
        query = page_query(wanted)
        before = _NEWEST if before is None else before
        return list(map(salvaged, await self._database.fetch(query, before=before, limit=limit)))

    async def revisions(self, job_ids: Collection[str]) -> dict[str, int]:
        query = sa.select(jobs.c.id, jobs.c.revision).where(jobs.c.id.in_(job_ids))
        return {row["id"]: row["revision"] for row in await self._database.fetch(query)}

    async def counts(self) -> dict[str, int]:
        query = sa.select(jobs.c.state, sa.func.count().label("jobs")).group_by(jobs.c.state)
        return {row["state"]: row["jobs"] for row in await self._database.fetch(query)}

    async def check(self) -> None:
        await self._database.fetch(sa.select(jobs.c.seq).limit(1))

    async def request_cancel(self, job_id: str) -> Record | None:
        """A job that never started ends here. Any other may have left files, so a daemon ends it.

        Returns None if the job had finished.
        """
        untouched = jobs.c.started_at.is_(None)
        statement = change(jobs.c.id == job_id, jobs.c.state.in_(ACTIVE)).values(
            cancel_requested=True,
            state=sa.case((untouched, "cancelled"), else_=jobs.c.state),
            finished_at=sa.case((untouched, self._database.now)),
        )
        return await self.outbox.ending(statement)

    async def retry(self, job_id: str, output: str | None) -> Record:
        this_job = jobs.c.id == job_id
        async with self._database.exclusive() as connection:
            state = await connection.scalar(sa.select(jobs.c.state).where(this_job))
            if state not in (None, "failed", "cancelled"):
                raise ConflictError(
                    f"only a failed or cancelled job can be retried; job {job_id} is {state}"
                )
            await self._admit(connection, output)
            statement = change(this_job).values(
                **not_started(), crashes=0, furthest=0, output=_output_key(output)
            )
            if record := await first(connection, statement.returning(jobs)):
                return record
        raise NoSuchJobError(job_id)

    async def delete(self, job_id: str) -> None:
        async with self._database.writing() as connection:
            if await _delete(connection, jobs.c.id == job_id, jobs.c.state.not_in(ACTIVE)):
                return
        state = (await self.get(job_id))["state"]
        raise ConflictError(f"job {job_id} is {state}; cancel it before deleting it")

    async def expire(self, age_seconds: float) -> int:
        """Delete the jobs that finished longer ago, in batches that keep no writer waiting."""
        async with self._database.reading() as connection:
            now = (await connection.execute(sa.select(self._database.now))).scalar_one()
        old = jobs.c.finished_at < now - age_seconds
        batch = sa.select(jobs.c.seq).where(old).limit(_EXPIRY_BATCH)
        total = 0
        while True:
            async with self._database.writing() as connection:
                count = await _delete(connection, old, jobs.c.seq.in_(batch))
            total += count
            if count < _EXPIRY_BATCH:
                return total
