"""Statements and transactions on SQLite or PostgreSQL, which modules of those names open."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from shardmill.jobs.damage import decode, salvaged
from shardmill.jobs.job_view import Record
from shardmill.jobs.page_cache import PageCache
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill.jobs.secrets import redact
from shardmill_workers.errors import ShardmillError

_DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error, OSError)
READERS = 32  # so that reads which wait for a busy disk do not hold up the others
EVERY_ENGINE: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",
    "json_deserializer": decode,
    "max_overflow": 0,
    "hide_parameters": True,
}
_POSTGRES_SECONDS = 60

# The time-out frees the lock of a daemon that stalls while it holds it.
_TAKE_POSTGRES_LOCK = (
    "SELECT set_config('idle_in_transaction_session_timeout', '3s', true), "
    "pg_advisory_xact_lock(hashtext('shardmill'))"
)


async def first(connection: AsyncConnection, statement: sa.Executable) -> Record | None:
    row = (await connection.execute(statement)).mappings().first()
    return None if row is None else salvaged(dict(row))


class Reader(NamedTuple):
    """Reads a local SQLite file beside its writer."""

    engine: sa.Engine
    cache: PageCache


class Database:
    """Outside `exclusive` each statement commits alone, so a stalled daemon holds no row."""

    def __init__(
        self,
        engine: AsyncEngine,
        name: str,
        reader: Reader | None = None,
        is_in_place: Callable[[], bool] = lambda: True,
    ) -> None:
        self._engine = engine
        self._reader = reader
        # Not the loop's own threads, which jobs may fill with slow calls to a file system.
        self._reader_threads = ThreadPoolExecutor(READERS, "database")
        self._is_in_place = is_in_place
        self._is_lost = False
        self.name = name
        """Holds no credentials."""
        self.is_shared = engine.dialect.name == "postgresql"
        """Whether other daemons may be using it."""
        self.now: sa.ColumnElement[float] = sa.literal_column(
            "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
            if self.is_shared
            else "((julianday('now') - 2440587.5) * 86400)",
            sa.Double,
        )
        self._patience: float | None = None  # a migration may take long
        # SQLite's writers would otherwise queue by sleeping and trying again.
        self._turn: AbstractAsyncContextManager[Any] = (
            nullcontext() if self.is_shared else asyncio.Lock()
        )

    async def __aenter__(self) -> Self:
        try:
            async with self.exclusive() as connection:
                if self.is_shared:  # Alembic takes its time between statements
                    await connection.exec_driver_sql(
                        "SET LOCAL idle_in_transaction_session_timeout = '120s'"
                    )
                await connection.run_sync(self._migrate)
        except BaseException:
            await self.__aexit__()
            raise
        self._patience = _POSTGRES_SECONDS if self.is_shared else None
        return self

    async def __aexit__(self, *error: object) -> None:
        self._reader_threads.shutdown(cancel_futures=True)
        await self._engine.dispose()
        if self._reader is not None:
            self._reader.engine.dispose()
            self._reader.cache.close()

    async def fetch(self, query: sa.Executable, **parameters: Any) -> list[Record]:
        """With a `reader` this takes one hop to a thread, where aiosqlite takes seven."""

        def run(connection: sa.Connection) -> list[Record]:
            result = connection.execute(query, parameters)
            names = list(result.keys())
            return [dict(zip(names, row, strict=True)) for row in result.all()]

        def connect_and_run(reader: Reader) -> list[Record]:
            with reader.cache.refilling(), reader.engine.connect() as connection:
                return run(connection)

        # The writer still has a deleted file open, so the jobs in it can be followed to their end.
        if self._reader is None or self._is_lost:
            async with self.reading() as connection:
                return await connection.run_sync(run)
        with self._explained():
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._reader_threads, connect_and_run, self._reader)

    async def require_lasting(self) -> None:
        """Raise if the next start would not find what is written now."""
        loop = asyncio.get_running_loop()
        self._is_lost = not await loop.run_in_executor(self._reader_threads, self._is_in_place)
        if self._is_lost:
            raise StoreUnavailableError(
                f"the job database {self.name} was deleted or moved, so a new job would be "
                "forgotten; restart the daemon, with a --state-dir that nothing cleans up"
            )

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[AsyncConnection]:
        with self._explained():
            # libpq has no time limit for an answer.
            limit = asyncio.timeout(self._patience)
            async with limit, self._engine.connect() as connection:
                yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _DATABASE_ERRORS as error:
            cause = getattr(error, "orig", None) or error
            said = redact(" ".join(str(cause).split())) or "no answer"
            raise StoreUnavailableError(
                f"the job database {self.name} is unavailable: {said}"
            ) from error

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[AsyncConnection]:
        async with self._turn, self.reading() as connection:
            yield connection

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[AsyncConnection]:
        """A transaction that no other such transaction overlaps, in any daemon."""
        async with self.writing() as connection:
            if self.is_shared:
                await connection.execution_options(isolation_level="READ COMMITTED")
            async with connection.begin():
                await connection.exec_driver_sql(
                    _TAKE_POSTGRES_LOCK if self.is_shared else "BEGIN IMMEDIATE"
                )
                yield connection

    def _migrate(self, connection: sa.Connection) -> None:
        config = Config(attributes={"connection": connection})
        scripts = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", scripts.replace("%", "%%"))
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        version = MigrationContext.configure(connection).get_current_revision()
        if version is not None and version not in known:
            raise ShardmillError(
                f"the job database {self.name} has schema version {version}, which a newer "
                "shardmill or another program wrote; upgrade shardmill, or use another database"
            )
        command.upgrade(config, "head")
