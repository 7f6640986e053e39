"""Notices of finished jobs. Each is stored with its job's end, and stays until it is delivered."""

import asyncio
import json
import uuid
from collections.abc import Iterable

import sqlalchemy as sa

from shardmill.jobs.database import Database, first
from shardmill.jobs.job_view import ACTIVE, Record, plain, summary
from shardmill.jobs.tables import jobs, notices

_LARGEST_RESULT = 64 << 10  # receivers refuse large bodies, and would never get the notice


def _body(record: Record) -> str:
    job = summary(record)
    fits = len(json.dumps(record["result"])) <= _LARGEST_RESULT
    data = {**job, "result": record["result"] if fits else None}
    # A receiver must not go looking for what a dry run would have written.
    subject = "dry_run" if job["request"].get("dry_run") else "job"
    event = {"type": f"{subject}.{job['state']}", "timestamp": job["finished_at"], "data": data}
    return json.dumps(plain(event), separators=(",", ":"))


class Outbox:
    def __init__(self, database: Database, webhooks: Iterable[str] = ()) -> None:
        self._database = database
        self.news = {webhook: asyncio.Event() for webhook in webhooks}
        """By the name of each webhook: set when it has a new notice."""

    async def ending(self, statement: sa.Update) -> Record | None:
        """Run a statement that may end a job, and return the job."""
        database = self._database
        async with database.exclusive() if self.news else database.writing() as connection:
            record = await first(connection, statement.returning(jobs))
            if record is None or record["state"] in ACTIVE:
                return record
            for webhook in self.news:
                insert = sa.insert(notices).values(created_at=database.now, due_at=database.now)
                notice = {"id": f"msg_{uuid.uuid4().hex}", "webhook": webhook, "tries": 0}
                notice |= {"job_id": record["id"], "body": _body(record)}
                await connection.execute(insert, notice)
        for event in self.news.values():
            event.set()
        return record

    async def take(self, webhook: str, seconds: float) -> Record | None:
        """The notice that has been due the longest. No daemon takes it again for `seconds`."""
        now = self._database.now
        due = sa.select(notices.c.id).where(notices.c.webhook == webhook, notices.c.due_at <= now)
        oldest = due.order_by(notices.c.due_at).limit(1).with_for_update(skip_locked=True)
        statement = sa.update(notices).where(notices.c.id == oldest.scalar_subquery())
        statement = statement.values(due_at=now + seconds, tries=notices.c.tries + 1)
        async with self._database.writing() as connection:
            return await first(connection, statement.returning(notices))

    async def postpone(self, notice: Record, seconds: float) -> None:
        statement = sa.update(notices).where(notices.c.id == notice["id"])
        await self._write(statement.values(due_at=self._database.now + seconds))

    async def remove(self, notice: Record) -> None:
        await self._write(sa.delete(notices).where(notices.c.id == notice["id"]))

    async def hasten(self) -> None:
        """Make every notice due. A restart often follows the mending of what held them up."""
        now = self._database.now
        ours = notices.c.webhook.in_(self.news) & (notices.c.due_at > now)
        await self._write(sa.update(notices).where(ours).values(due_at=now))

    async def expire(self, age_seconds: float) -> int:
        old = notices.c.created_at < self._database.now - age_seconds
        return await self._write(sa.delete(notices).where(old))

    async def count(self) -> int:
        query = sa.select(sa.func.count().label("waiting")).select_from(notices)
        return int((await self._database.fetch(query))[0]["waiting"])

    async def _write(self, statement: sa.Update | sa.Delete) -> int:
        async with self._database.writing() as connection:
            return (await connection.execute(statement)).rowcount
