"""The folder that holds a daemon's SQLite database, which only one daemon may use."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardmill.jobs.logs import log
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.pipeline.areas import is_area_name
from shardmill_workers.storage.mounts import mount_of
from shardmill_workers.storage.os_errors import explained

# WAL needs shared memory that network file systems lack, so it is used only on known local ones.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
_LOCK, _DATABASE = "daemon.lock", "jobs.sqlite3"
_PULSE_SECONDS, _SILENT_SECONDS = 0.5, 3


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
            held.enter_context(_pulsing(lock, handle.fileno()))
        yield SqliteFile(database, is_local and has_locks, has_locks)


@contextmanager
def _pulsing(lock: Path, descriptor: int) -> Iterator[None]:
    """On a mount without locks, a live daemon keeps changing the file. Every release heeds that."""
    ours = f"/proc/{os.getpid()}/fd/{descriptor}"
    with suppress(OSError, ValueError):  # on this machine even a suspended daemon shows
        if (theirs := lock.read_text().partition(" ")[0]) != ours and lock.samefile(theirs):
            raise _in_use(str(lock.parent))

    def beat() -> tuple[str, float]:
        mark, began = f"{ours} {os.urandom(8).hex()}", time.monotonic()
        lock.write_text(mark)
        return mark, began

    def pulse(mark: str, last: float) -> None:
        while not stopped.wait(_PULSE_SECONDS):
            with suppress(OSError):
                if time.monotonic() - last >= _SILENT_SECONDS and lock.read_text() != mark:
                    log.error("another daemon took %s while this one stalled", lock.parent)
                    os._exit(1)  # an orderly stop would write to the database
                mark, last = beat()

    mark, _ = beat()
    time.sleep(_SILENT_SECONDS)
    if lock.read_text() != mark:
        raise _in_use(str(lock.parent))
    stopped = threading.Event()
    thread = threading.Thread(target=pulse, args=beat(), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _in_use(folder: str) -> ShardmillError:
    return ShardmillError(
        f"another daemon is using {folder}; give this one its own --state-dir, "
        "or share a queue through PostgreSQL with --database-url"
    )
