"""Connections to SQLite or PostgreSQL, and all that differs between the two."""

import asyncio
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from shardmill.jobs.record import Record
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill.jobs.state_folder import SqliteFile
from shardmill_workers.errors import ShardmillError, UsageError

_DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError, sqlite3.Error, OSError)
_READERS = 8  # so that reads which wait for a busy disk do not hold up the others

# The time-out frees the lock of a daemon that stalls while it holds it.
_TAKE_POSTGRES_LOCK = (
    "SELECT set_config('idle_in_transaction_session_timeout', '3s', true), "
    "pg_advisory_xact_lock(hashtext('shardmill'))"
)


class Database:
    """Outside `exclusive` each statement commits alone, so a stalled daemon holds no row."""

    def __init__(
        self,
        engine: AsyncEngine,
        name: str,
        driver_errors: tuple[type[Exception], ...] = (),
        reader: sa.Engine | None = None,
    ) -> None:
        self._engine = engine
        self._reader = reader
        # Not the loop's own threads, which jobs may fill with slow calls to a file system.
        self._reader_threads = ThreadPoolExecutor(_READERS, "database")
        self._errors: tuple[type[Exception], ...] = (*_DATABASE_ERRORS, *driver_errors)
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
        return self

    async def __aexit__(self, *error: object) -> None:
        self._reader_threads.shutdown(cancel_futures=True)
        if self._reader is not None:
            self._reader.dispose()
        await self._engine.dispose()

    async def fetch(self, query: sa.Executable, **parameters: Any) -> list[Record]:
        """With a `reader` this takes one hop to a thread, where aiosqlite takes seven."""

        def run(connection: sa.Connection) -> list[Record]:
            result = connection.execute(query, parameters)
            names = list(result.keys())
            return [dict(zip(names, row, strict=True)) for row in result.all()]

        def connect_and_run(reader: sa.Engine) -> list[Record]:
            with reader.connect() as connection:
                return run(connection)

        if self._reader is None:
            async with self.reading() as connection:
                return await connection.run_sync(run)
        with self._explained():
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._reader_threads, connect_and_run, self._reader)

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[AsyncConnection]:
        with self._explained():
            async with self._engine.connect() as connection:
                yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            cause = getattr(error, "orig", None) or error
            raise StoreUnavailableError(
                f"the job database {self.name} is unavailable: {str(cause) or 'no answer'}"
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


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # it takes no lone surrogate, which a file name may hold
        return json.loads(text)


_EVERY_ENGINE: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",
    "json_deserializer": _decode,
    "max_overflow": 0,
}


def sqlite_database(file: SqliteFile) -> Database:
    if sqlite3.sqlite_version_info < (3, 35):
        raise ShardmillError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the daemon needs 3.35; "
            "use a newer Python build, or PostgreSQL with --database-url"
        )

    def connect() -> Any:
        import aiosqlite

        # Unlike `nolock`, this VFS can take a file that was moved here out of WAL mode.
        uri = f"file:{quote(os.fsencode(file.path))}{'' if file.has_locks else '?vfs=unix-none'}"
        return aiosqlite.connect(uri, uri=True, timeout=30)

    engine = create_async_engine(
        "sqlite+aiosqlite://",
        async_creator=connect,
        poolclass=sa.AsyncAdaptedQueuePool,
        pool_size=1,
        **_EVERY_ENGINE,
    )

    @sa.event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        cursor = connection.cursor()
        # For a new file. A page of jobs then takes 4 reads from the disk, not 25.
        cursor.execute("PRAGMA page_size = 32768")
        if not file.has_locks:  # which needs no shared memory
            cursor.execute("PRAGMA locking_mode = EXCLUSIVE")
        cursor.execute(f"PRAGMA journal_mode = {'WAL' if file.wal else 'DELETE'}")
        cursor.execute("PRAGMA synchronous = FULL")
        cursor.close()

    if not file.wal:  # a reader and the writer would shut each other out
        return Database(engine, file.path)
    reader = sa.create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(file.path, timeout=30, check_same_thread=False),
        poolclass=sa.QueuePool,
        pool_size=_READERS,
        **_EVERY_ENGINE,
    )
    return Database(engine, file.path, reader=reader)


def postgres_database(url: str) -> Database:
    """Takes libpq's URLs, `sslmode` and the `PG*` variables included."""
    import asyncpg  # type: ignore[import-untyped]

    scheme, _, rest = url.partition("://")
    dsn = f"postgresql://{rest}"
    try:
        parsed = sa.make_url(dsn)
    except (ValueError, sa.exc.ArgumentError):
        parsed = None
    # Not echoed, and a second "@" is refused: a part of the password would pass for the host.
    if not parsed or scheme.split("+")[0] not in ("postgresql", "postgres") or rest.count("@") > 1:
        raise UsageError(
            "--database-url must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
            "special characters percent-encoded; for SQLite, give --state-dir instead"
        )

    async def connect() -> Any:
        try:
            return await asyncpg.connect(dsn, timeout=5, command_timeout=60)
        except ValueError:
            raise UsageError("--database-url has a wrong port or option") from None

    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=connect,
        pool_size=10,
        pool_timeout=10,
        pool_pre_ping=True,
        **_EVERY_ENGINE,
    )
    name = f"{parsed.host or 'localhost'}:{parsed.port or 5432}/{parsed.database or ''}"
    return Database(engine, name, (asyncpg.PostgresError, asyncpg.InterfaceError))
