"""Databases as the first release wrote them. The samples are frozen: never write them again."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE_SECONDS, Daemon

SAMPLES = Path(__file__).parent / "samples"
CHECKPOINT = Path(__file__).parents[1] / "data/z2-bf16-dp3-groups/checkpoint"


def script(name, folder):
    text = (SAMPLES / name).read_text()
    return text.replace("/data/run", str(CHECKPOINT)).replace("/data/out", str(folder))


def restore_sqlite(folder, changes=""):
    (folder / ".shardmill-state").mkdir()
    with closing(sqlite3.connect(folder / ".shardmill-state/jobs.sqlite3")) as database:
        database.executescript(script("version-1.sql", folder) + changes)


@pytest.mark.parametrize("server", ["sqlite", "postgres"])
def test_version_1_opens_whole_and_its_interrupted_job_finishes(server, request, tmp_path):
    flags = ["--root", CHECKPOINT, "--root", tmp_path, "--keep-days", 0]
    if server == "sqlite":
        restore_sqlite(tmp_path)
    else:
        postgres = request.getfixturevalue("postgres_server")
        flags += ["--database-url", url := postgres.new_database()]
        # The lease has ended, whatever this machine's clock says.
        lapsed = "UPDATE public.jobs SET lease_expires_at = 1 WHERE state = 'running'"
        postgres.sql(url, script("version-1-postgres.sql", tmp_path) + lapsed)
    with Daemon(tmp_path, *flags) as daemon:
        client = daemon.client
        interrupted, failed, succeeded = map(client.get, client.list().jobs)
        assert client.wait(interrupted, PATIENCE_SECONDS).state == "succeeded"
        assert (failed.state, failed.priority) == ("failed", 5)
        assert "missing" in failed.error.detail
        assert (succeeded.labels, succeeded.parent, succeeded.warnings) == ({}, None, [])
        assert succeeded.bytes_written == succeeded.result["stats"]["bytes_written"] > 0
        took = (succeeded.finished_at - succeeded.started_at).total_seconds()
        assert succeeded.seconds_running == pytest.approx(took, abs=0.01)
        assert [job.id for job in client.list(source=CHECKPOINT / "missing")] == [failed.id]
        fields = {"source": CHECKPOINT, "destination": "first", "idempotency_key": "first"}
        assert client.submit("convert", **fields).id == succeeded.id
        new = daemon.run("inspect", source=CHECKPOINT, labels={"new": "yes"})
        listed = [job.id for job in client.list(source=CHECKPOINT)]
        assert listed == [new.id, interrupted.id, failed.id, succeeded.id]
    assert (tmp_path / "second/zero").is_dir()


def test_a_damaged_record_does_not_stop_the_migration_and_no_cursor_is_used_again(tmp_path):
    changes = "UPDATE jobs SET request = '{' WHERE seq = 2; DELETE FROM jobs WHERE seq = 3;"
    restore_sqlite(tmp_path, changes)
    with Daemon(tmp_path, "--keep-days", 0) as daemon:
        daemon.run("inspect", source="new")
        damaged, sound = daemon.client.list(cursor="4")
    assert ("damaged" in damaged.warnings[0], sound.state) == (True, "succeeded")
