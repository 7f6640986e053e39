"""The SQLite file on network mounts, and in the page cache."""

import asyncio
import errno
import fcntl
import os
import threading
import time
from contextlib import closing

import pytest

from shardmill.jobs import page_cache, state_folder
from shardmill.jobs.sqlite import sqlite_database
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage.mounts import Mount
from tests.support.daemon import wait_until

MOUNTS = {
    "/": "ext4",
    "/home": "nfs4",
    "/home/local": "xfs",
    "/scratch": "lustre",
    "/bucket": "fuse.gcsfuse",
}


def test_only_known_local_file_systems_get_wal_mode_and_a_bucket_is_refused(tmp_path, monkeypatch):
    table = [
        Mount(0, "/", f"{tmp_path}{at}".rstrip("/"), kind, "", []) for at, kind in MOUNTS.items()
    ]
    table += [Mount(0, "/", f"{tmp_path}/covered", kind, "", []) for kind in ("tmpfs", "gpfs")]
    monkeypatch.setattr("shardmill_workers.storage.mounts.mounts", lambda: table)
    local = ["var/lib", "homework", "home/local/a"]
    for path in [*local, "home", "home/a", "scratch/a", "covered/a"]:
        with state_folder.hold_state_folder(str(tmp_path / path)) as file:
            assert file.wal == (path in local)
    with pytest.raises(ShardmillError, match="mounted by gcsfuse"):
        state_folder.hold_state_folder(str(tmp_path / "bucket/a")).__enter__()
    assert not (tmp_path / "bucket").exists()


def test_a_read_from_the_disk_brings_the_whole_file_back_once(tmp_path, monkeypatch):
    (path := tmp_path / "database").write_bytes(bytes(size := 1_300_000))
    hints, blocks = [], iter([0, 0, 0, 8, 8, 16])  # the first read finds its pages, two do not
    monkeypatch.setattr(page_cache, "_blocks_read", lambda: next(blocks))
    monkeypatch.setattr(
        os, "posix_fadvise", lambda _, start, length, __: hints.append((start, length))
    )
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    with closing(page_cache.PageCache(str(path))) as cache:
        for sweeps in (0, 1, 1):
            with cache.refilling():
                pass
            assert sum(min(length, size - start) for start, length in hints) == sweeps * size


def journal_mode(file):
    async def ask():
        async with sqlite_database(file) as database, database.reading() as connection:
            return (await connection.exec_driver_sql("PRAGMA journal_mode")).scalar()

    return asyncio.run(ask())


def test_a_database_moved_to_a_network_mount_leaves_wal_mode(tmp_path, monkeypatch):
    for is_local, mode in ((True, "wal"), (False, "delete")):
        monkeypatch.setattr(state_folder, "_is_on_local_disk", lambda _, answer=is_local: answer)
        with state_folder.hold_state_folder(str(tmp_path)) as file:
            assert journal_mode(file) == mode


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(state_folder, "_PULSE_SECONDS", 0.01)
    monkeypatch.setattr(state_folder, "_SILENT_SECONDS", 0.2)


def test_without_locks_a_second_daemon_is_still_refused(tmp_path, no_locks, monkeypatch):
    journal_mode(state_folder.SqliteFile(str(tmp_path / "jobs.sqlite3"), True, True))
    monkeypatch.setattr(state_folder, "_PULSE_SECONDS", 3600)  # as after Ctrl-Z
    with state_folder.hold_state_folder(str(tmp_path)) as file:
        assert journal_mode(file) == "delete"
        with pytest.raises(ShardmillError, match="another daemon"):
            state_folder.hold_state_folder(str(tmp_path)).__enter__()
    # The first has ended. As in a new container, this one has its pid and its descriptor.
    with state_folder.hold_state_folder(str(tmp_path)) as file:
        assert not file.has_locks


def test_without_locks_the_first_release_and_this_one_see_each_other(
    tmp_path, no_locks, monkeypatch
):
    lock = tmp_path / "daemon.lock"
    monkeypatch.setattr(os, "_exit", lambda _: None)  # a busy machine may stall the pulse
    with state_folder.hold_state_folder(str(tmp_path)):
        lock.write_text("0123456789abcdef")  # it starts only if this stays
        wait_until(lambda: lock.read_text() != "0123456789abcdef")
    monkeypatch.setattr(time, "sleep", lambda _: lock.write_text("fedcba9876543210"))  # its pulse
    with pytest.raises(ShardmillError, match="another daemon"):
        state_folder.hold_state_folder(str(tmp_path)).__enter__()


def test_without_locks_a_daemon_that_stalled_and_was_replaced_exits(
    tmp_path, no_locks, monkeypatch
):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setattr(state_folder, "_PULSE_SECONDS", 0.3)  # each comes too late
    with state_folder.hold_state_folder(str(tmp_path)):
        wait_until(lambda: (tmp_path / "daemon.lock").write_text("another's") and exits)
    assert exits[0] == 1
