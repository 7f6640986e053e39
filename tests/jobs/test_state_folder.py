"""The SQLite file: on network mounts, and as the first release wrote it."""

import asyncio
import errno
import fcntl
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from shardmill.jobs import state_folder
from shardmill.jobs.sqlite import sqlite_database
from shardmill_workers.errors import ShardmillError
from tests.support.daemon import PATIENCE_SECONDS, Daemon

SAMPLE = Path(__file__).parent / "samples/version-1.sql"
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


def test_a_version_1_database_opens_and_its_interrupted_job_finishes(tmp_path):
    """The sample is frozen: never write it again."""
    checkpoint = Path(__file__).parents[1] / "data/z2-bf16-dp3-groups/checkpoint"
    script = SAMPLE.read_text().replace("/data/run", str(checkpoint))
    (tmp_path / ".shardmill-state").mkdir()
    with closing(sqlite3.connect(tmp_path / ".shardmill-state/jobs.sqlite3")) as database:
        database.executescript(script.replace("/data/out", str(tmp_path)))
    with Daemon(tmp_path, "--root", checkpoint, "--root", tmp_path, "--keep-days", 0) as daemon:
        interrupted, failed, succeeded = map(daemon.client.get, daemon.client.list().jobs)
        assert daemon.client.wait(interrupted, PATIENCE_SECONDS).state == "succeeded"
        assert (failed.state, failed.priority) == ("failed", 5)
        assert "missing" in failed.error.detail
        assert succeeded.result["stats"]["bytes_written"] > 0
        fields = {"source": checkpoint, "destination": "first", "idempotency_key": "first"}
        assert daemon.client.submit("convert", **fields).id == succeeded.id
    assert (tmp_path / "second/zero").is_dir()
