"""The folder that holds a daemon's SQLite database, which only one daemon may use."""

import asyncio
import errno
import fcntl
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.pipeline.areas import is_area_name
from shardmill_workers.pipeline.lease import Lease, TakenError, beat_of
from shardmill_workers.storage.mounts import mount_of
from shardmill_workers.storage.os_errors import explained

# WAL needs shared memory that network file systems lack, so it is used only on known local ones.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_LOCK, _DATABASE = "daemon.lock", "jobs.sqlite3"


@dataclass(frozen=True)
class SqliteFile:
    path: str
    wal: bool
    has_locks: bool


def _make_private(folder: str) -> None:
    """The files, since a folder that was there may have other uses."""
    if not os.path.isdir(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
        Path(folder, ".gitignore").write_text("*\n")  # by default it is in the working folder
    for name in (_LOCK, _DATABASE):  # SQLite gives its other files the database's mode
        with suppress(FileExistsError):
            Path(folder, name).touch(0o600, exist_ok=False)
    for path in state_files(folder):
        with suppress(FileNotFoundError):
            if os.stat(path).st_mode & 0o077:
                os.chmod(path, 0o600)


def state_files(folder: str) -> list[str]:
    names = (_LOCK, *(_DATABASE + suffix for suffix in ("", "-wal", "-shm", "-journal")))
    return [os.path.join(folder, name) for name in names]


def _is_on_local_disk(folder: str) -> bool:
    mount = mount_of(folder)
    if mount and mount.bucket_driver:
        raise UsageError(
            f"{folder} is in a bucket, mounted by {mount.bucket_driver}, where a database would "
            "lose jobs; choose a --state-dir on a disk, or PostgreSQL with --database-url"
        )
    return mount is not None and mount.kind in _LOCAL_FILE_SYSTEMS


@contextmanager
def hold_state_folder(folder: str) -> Iterator[SqliteFile]:
    folder = os.path.realpath(folder)
    if any(map(is_area_name, folder.split("/"))):
        raise UsageError(
            f"{folder} has a name that jobs use for their work folders, which they remove; "
            "choose another --state-dir"
        )
    is_local = _is_on_local_disk(folder)
    lock, database = Path(folder, _LOCK), os.path.join(folder, _DATABASE)
    with explained("write", folder):
        _make_private(folder)
        handle = lock.open("a")
    with handle, ExitStack() as held:
        has_locks = True
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _in_use(folder) from None
            has_locks = False
            _take_lease(folder, held)
        yield SqliteFile(database, is_local and has_locks, has_locks)


def _take_lease(folder: str, held: ExitStack) -> None:
    """On a mount without locks, hold the folder as a job holds its destination."""
    token = uuid.uuid4().hex
    lease = Lease(area := os.path.join(folder, "daemon.lease"), folder, None, token, 1, token)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    run = partial(asyncio.run_coroutine_threadsafe, loop=loop)
    held.callback(lambda: run(lease.release()).result())
    make_area = partial(asyncio.to_thread, os.makedirs, area, 0o700, exist_ok=True)
    try:
        run(lease.acquire(make_area, partial(storage.walk, area))).result()
    except TakenError:
        raise _in_use(folder) from None
    held.callback(Path(beat_of(lease.location)).unlink, missing_ok=True)
    held.callback(run(lease.keep_alive()).cancel)


def _in_use(folder: str) -> ShardmillError:
    return ShardmillError(
        f"another daemon is using {folder}; give this one its own --state-dir, "
        "or share a queue through PostgreSQL with --database-url"
    )
