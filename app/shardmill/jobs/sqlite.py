"""Opens the job database in a SQLite file."""

import os
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiosqlite
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from shardmill.jobs.database import EVERY_ENGINE, READERS, Database, Reader
from shardmill.jobs.page_cache import PageCache
from shardmill.jobs.state_folder import SqliteFile
from shardmill_workers.errors import ShardmillError


class _Connection(sqlite3.Connection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # One damaged byte would otherwise fail every query that meets its row.
        self.text_factory = lambda data: data.decode(errors="surrogateescape")


def sqlite_database(file: SqliteFile) -> Database:
    if sqlite3.sqlite_version_info < (3, 35):
        raise ShardmillError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the daemon needs 3.35; "
            "use a newer Python build, or PostgreSQL with --database-url"
        )
    if not os.path.exists(file.path):
        Path(file.path).touch(0o600)
    identity = os.stat(file.path)

    def is_in_place() -> bool:
        try:
            return os.path.samestat(os.stat(file.path), identity)
        except OSError:
            return False

    def connect(open_with: Any) -> Any:
        if not is_in_place():  # what is there now may be another daemon's
            raise sqlite3.OperationalError("it was deleted or moved; restart the daemon")
        # Unlike `nolock`, this VFS can take a file that was moved here out of WAL mode.
        uri = f"file:{quote(os.fsencode(file.path))}{'' if file.has_locks else '?vfs=unix-none'}"
        return open_with(uri, uri=True, timeout=30, factory=_Connection, check_same_thread=False)

    engine = create_async_engine(
        "sqlite+aiosqlite://",
        async_creator=partial(connect, aiosqlite.connect),
        poolclass=sa.AsyncAdaptedQueuePool,
        pool_size=1,
        **EVERY_ENGINE,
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
        cursor.execute(f"PRAGMA journal_size_limit = {64 << 20}")  # a migration fills the log
        cursor.close()

    if not file.wal:  # a reader and the writer would shut each other out
        return Database(engine, file.path, is_in_place=is_in_place)
    reader = sa.create_engine(
        "sqlite://",
        creator=partial(connect, sqlite3.connect),
        poolclass=sa.QueuePool,
        pool_size=READERS,
        pool_use_lifo=True,
        **EVERY_ENGINE,
    )
    return Database(engine, file.path, Reader(reader, PageCache(file.path)), is_in_place)
