"""What daemons do to stored jobs: claim them under a lease, renew it, and let go."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from shardmill.jobs.database import Database, first
from shardmill.jobs.job_view import Record
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.store import change
from shardmill.jobs.tables import jobs

SUSPECT_CRASHES = 2
"""A daemon runs one job with this many crashes at a time, so that the blame falls on the cause."""
MOST_CRASHES = 5

_NO_OWNER = {"owner": None, "lease_expires_at": None}
_NEW = jobs.c.started_at.is_(None)
_ONLY_TO_CLEAN_UP = jobs.c.cancel_requested | jobs.c.result.is_not(None)


def _change_own(claim: Record) -> sa.Update:
    return change(
        jobs.c.id == claim["id"], jobs.c.attempts == claim["attempts"], jobs.c.state == "running"
    )


class Leases:
    """A claim is the claimed record: its `id` and `attempts` fence every later write."""

    def __init__(
        self, database: Database, outbox: Outbox, owner: str, seconds: float, kinds: Collection[str]
    ) -> None:
        self._database = database
        self._outbox = outbox
        self._owner = owner
        self.seconds = seconds
        self.is_shared = database.is_shared
        # A newer daemon on the same database may queue kinds that this one lacks.
        self._queued = (jobs.c.state == "queued") & jobs.c.kind.in_(kinds)
        self._own = (jobs.c.state == "running") & jobs.c.kind.in_(kinds) & (jobs.c.owner == owner)
        self._standing = sa.select(*jobs.c["id", "attempts", "cancel_requested"]).where(self._own)
        since_renewal = database.now + seconds - jobs.c.lease_expires_at
        self.time_run = jobs.c.seconds_running + since_renewal
        """For a job that keeps no time of its own: its `seconds_running`, at each renewal."""

    async def claim(
        self, *, new_first: bool = False, suspects: bool = True, only_to_clean_up: bool = False
    ) -> Record | None:
        candidate = sa.select(jobs.c.seq).where(self._queued)
        if only_to_clean_up:
            candidate = candidate.where(_ONLY_TO_CLEAN_UP)
        elif not suspects:
            candidate = candidate.where(jobs.c.crashes < SUSPECT_CRASHES)
        order = [jobs.c.priority.desc(), *([_NEW.desc()] if new_first else []), jobs.c.seq]
        candidate = candidate.order_by(*order).limit(1).with_for_update(skip_locked=True)
        statement = change(jobs.c.seq == candidate.scalar_subquery()).values(
            state="running",
            owner=self._owner,
            attempts=jobs.c.attempts + 1,
            lease_expires_at=self._database.now + self.seconds,
            started_at=sa.func.coalesce(jobs.c.started_at, self._database.now),
        )
        async with self._database.writing() as connection:
            return await first(connection, statement.returning(jobs))

    async def is_outranked(self, priority: int) -> bool:
        """Whether a job waits with a higher priority, or with the same and without a turn yet."""
        query = sa.select(jobs.c.seq).where(
            self._queued,
            jobs.c.crashes < SUSPECT_CRASHES,
            (jobs.c.priority > priority) | ((jobs.c.priority == priority) & _NEW),
        )
        return bool(await self._database.fetch(query.limit(1)))

    async def renew(self, claim: Record, **columns: Any) -> Record | None:
        """Extend the lease. Returns `cancel_requested`, or None if the job is no longer ours."""
        expiry = self._database.now + self.seconds
        return await self._write(claim, lease_expires_at=expiry, **columns)

    async def renew_all(self, claims: Collection[Record]) -> None:
        """In one write, which no long poll takes for news."""
        statement = sa.update(jobs).where(self._own, jobs.c.id.in_([c["id"] for c in claims]))
        expiry = self._database.now + self.seconds
        async with self._database.writing() as connection:
            await connection.execute(
                statement.values(lease_expires_at=expiry, seconds_running=self.time_run)
            )

    async def standing(self) -> dict[tuple[str, int], bool]:
        """The claims that are still ours, by id and attempt, and whether each is cancelled."""
        rows = await self._database.fetch(self._standing)
        return {(row["id"], row["attempts"]): bool(row["cancel_requested"]) for row in rows}

    async def release(self, claim: Record, **columns: Any) -> bool:
        """Put the job back in the queue, to be resumed."""
        return await self._write(claim, state="queued", **_NO_OWNER, **columns) is not None

    async def finish(self, claim: Record, **columns: Any) -> bool:
        statement = _change_own(claim).values(
            finished_at=self._database.now, **_NO_OWNER, **columns
        )
        return await self._outbox.ending(statement) is not None

    async def _write(self, claim: Record, **columns: Any) -> Record | None:
        statement = _change_own(claim).values(**columns)
        async with self._database.writing() as connection:
            return await first(connection, statement.returning(jobs.c.cancel_requested))

    async def requeue_predecessors(self) -> list[str]:
        """Take back, without waiting for their leases, the jobs of the daemon that we replace."""
        return await self._requeue(jobs.c.owner == self._owner if self.is_shared else sa.true())

    async def requeue_expired(self, still_running: Collection[str]) -> list[str]:
        expired = jobs.c.lease_expires_at < self._database.now
        return await self._requeue(expired & jobs.c.id.not_in(still_running))

    async def _requeue(self, abandoned: sa.ColumnElement[bool]) -> list[str]:
        statement = change(jobs.c.state == "running", abandoned).values(
            state="queued", crashes=jobs.c.crashes + 1, **_NO_OWNER
        )
        async with self._database.writing() as connection:
            return list(await connection.scalars(statement.returning(jobs.c.id)))
