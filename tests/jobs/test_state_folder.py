"""The SQLite file on network mounts."""

import asyncio
import errno
import fcntl

import pytest

from shardmill.jobs import state_folder
from shardmill.jobs.sqlite import sqlite_database
from shardmill_workers.errors import ShardmillError

MOUNTS = r"""/dev/sda1 / ext4 rw 0 0
server:/home /home nfs4 rw 0 0
/dev/sdb1 /home/local xfs rw 0 0
mds@tcp:/fs /big\040scratch lustre rw 0 0
tmpfs /covered tmpfs rw 0 0
gpfs0 /covered gpfs rw 0 0
"""


def test_only_known_local_file_systems_count_as_local(tmp_path):
    (mounts := tmp_path / "mounts").write_text(MOUNTS)
    local = ["/var/lib", "/homework", "/home/local/a"]
    for path in [*local, "/home", "/home/a", "/big scratch/a", "/covered/a"]:
        assert state_folder.is_on_local_disk(path, str(mounts)) == (path in local)
    assert not state_folder.is_on_local_disk("/var/lib", str(tmp_path / "missing"))


def journal_mode(file):
    async def ask():
        async with sqlite_database(file) as database, database.reading() as connection:
            return (await connection.exec_driver_sql("PRAGMA journal_mode")).scalar()

    return asyncio.run(ask())


def test_a_database_moved_to_a_network_mount_leaves_wal_mode(tmp_path, monkeypatch):
    for is_local, mode in ((True, "wal"), (False, "delete")):
        monkeypatch.setattr(state_folder, "is_on_local_disk", lambda _, answer=is_local: answer)
        with state_folder.hold_state_folder(str(tmp_path)) as file:
            assert journal_mode(file) == mode


def test_without_locks_a_second_daemon_is_still_refused(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with state_folder.hold_state_folder(str(tmp_path)) as file:
        journal_mode(file)
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    with state_folder.hold_state_folder(str(tmp_path)) as file:
        assert journal_mode(file) == "delete"
        with pytest.raises(ShardmillError, match="another daemon"):
            state_folder.hold_state_folder(str(tmp_path)).__enter__()
