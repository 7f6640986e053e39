"""A daemon whose database is open to others, gone, full or damaged."""

import resource
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

from shardmill.jobs.state_folder import hold_state_folder, state_files
from tests.support.daemon import PATIENCE_SECONDS, Daemon, metric, wait_until
from tests.support.files import read_tree
from tests.support.scripted import MAIN, assert_whole, hold

INSPECT = {"kind": "inspect", "source": "run"}


def test_records_are_private_in_a_folder_that_was_there(tmp_path):
    def modes():
        return {stat.S_IMODE(file.stat().st_mode) for file in daemon.state.glob("jobs.*")}

    with Daemon(tmp_path) as daemon:  # which makes the folder first, for its log
        daemon.run(**INSPECT)
        assert modes() == {0o600}
        daemon.kill()
    for file in daemon.state.glob("jobs.*"):  # as the first release left them
        file.chmod(0o644)
    with hold_state_folder(str(daemon.state)):
        assert modes() == {0o600}


def test_no_job_is_accepted_once_the_folder_is_deleted_and_those_under_way_end(tmp_path):
    with Daemon(tmp_path, "--state-dir", "state", "--max-running", 1, module=MAIN) as daemon:
        assert (tmp_path / "state/.gitignore").read_text() == "*\n"
        jobs = [hold(daemon, "running"), daemon.client.submit("scripted", destination="queued")]
        shutil.rmtree(tmp_path / "state")
        answer = daemon.http.post("/v1/jobs", json=INSPECT)
        assert (answer.status_code, "deleted or moved" in answer.text) == (503, True)
        assert daemon.http.get("/readyz").status_code == 503
        (tmp_path / "gate").touch()
        for job in jobs:
            job = daemon.client.wait(job, PATIENCE_SECONDS)
            assert_whole(job.request["destination"], job.result)
    assert "deleted or moved" in daemon.log


def test_a_job_from_a_restored_backup_leaves_newer_output_alone(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/z2-plain-dp3/checkpoint", tmp_path / "run")
    fields = {"source": "run", "destination": "out", "format": "safetensors", "overwrite": True}
    with Daemon(tmp_path) as daemon:
        old, new = (daemon.run("convert", **fields, dtype=dtype) for dtype in ("fp32", "fp16"))
        newer = read_tree(tmp_path / "out")
        daemon.kill()
        with closing(sqlite3.connect(daemon.state / "jobs.sqlite3")) as database, database:
            database.execute("DELETE FROM jobs WHERE id = ?", [new.id])  # as it was an hour ago
            database.execute(
                "UPDATE jobs SET state = 'running', result = NULL, finished_at = NULL, "
                "created_at = created_at - 3600"
            )
        daemon.start()
        again = daemon.client.wait(old, PATIENCE_SECONDS)
    assert "written after this job was submitted" in again.error.detail
    assert new.state == "succeeded"
    assert read_tree(tmp_path / "out") == newer


def test_a_daemon_is_not_ready_while_its_disk_is_full(tmp_path):
    """The limit on the size of files stands in for the disk."""

    def limit_files(size):
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Daemon(tmp_path) as daemon:
        limit_files(1)
        wait_until(lambda: daemon.http.get("/readyz").status_code == 503)  # before any job
        assert daemon.http.post("/v1/jobs", json=INSPECT).status_code == 503
        assert metric(daemon, "shardmill_database_up") == 0
        limit_files(resource.RLIM_INFINITY)
        wait_until(lambda: daemon.http.get("/readyz").status_code == 200)  # and without one
        assert daemon.client.list().jobs == []


def test_a_damaged_index_makes_the_daemon_unready_and_is_logged(tmp_path):
    with Daemon(tmp_path) as daemon:
        daemon.run(**INSPECT)
        daemon.stop()
        with closing(sqlite3.connect(state_files(daemon.state)[1])) as database:
            ((size,),) = database.execute("PRAGMA page_size")
            query = "SELECT rootpage FROM sqlite_master WHERE name = 'jobs_by_id'"
            ((page,),) = database.execute(query)
        with open(state_files(daemon.state)[1], "r+b") as file:
            file.seek((page - 1) * size)
            file.write(bytes(size))
        daemon.start()
        assert daemon.http.post("/v1/jobs", json=INSPECT).status_code == 503
        assert daemon.http.get("/readyz").status_code == 503
    assert "malformed" in daemon.log


def test_damaged_records_are_listed_as_such_never_run_and_can_be_deleted(tmp_path):
    damages = [
        ("request", "request = replace(request, 'run', char(13) || 'un')"),
        ("request", "request = replace(request, 'run', CAST(x'f2' AS TEXT)), state = 'queued'"),
        ("progress", "progress = replace(progress, 'phase', 'phasd')"),
        ("warnings", "warnings = '7'"),
        ("kind", "kind = CAST(x'e9' AS TEXT) || 'nspect'"),
        ("state", "state = 'failee'"),
        ("created_at", "created_at = 1e300"),
    ]
    with Daemon(tmp_path) as daemon:
        sound, *harmed = (daemon.run(**INSPECT) for _ in range(len(damages) + 1))
        daemon.stop()
        with closing(sqlite3.connect(state_files(daemon.state)[1])) as database, database:
            for job, (_, damage) in zip(harmed, damages, strict=True):
                database.execute(f"UPDATE jobs SET {damage} WHERE id = ?", [job.id])
        client = daemon.start().client
        assert "request is damaged" in client.wait(harmed[1], PATIENCE_SECONDS).error.detail
        assert daemon.http.post(f"/v1/jobs/{harmed[0].id}/retry").status_code == 409
        assert len(client.list()) == len(harmed) + 1
        for job, (column, _) in zip(harmed, damages, strict=True):
            assert client.get(job).warnings[-1].endswith(f"has lost its {column}")
            client.delete(job)
        assert [job.id for job in client.list()] == [sound.id]
    assert "Traceback" not in daemon.log


def test_a_deleted_working_folder_stops_only_relative_paths(tmp_path):
    (here := tmp_path / "checkpoint-1").mkdir()
    with Daemon(here, "--root", tmp_path, "--state-dir", tmp_path / "state", module=MAIN) as daemon:
        shutil.rmtree(here)
        answer = daemon.http.post("/v1/jobs", json=INSPECT)
        assert (answer.status_code, answer.json()["errors"][0]["field"]) == (422, "source")
        assert_whole(tmp_path / "out", daemon.run("scripted", destination=tmp_path / "out").result)
        fields = {"destination": tmp_path / "lost", "fault": "kill-worker"}
        assert "lost its worker" in daemon.run("scripted", **fields).error.detail
        assert daemon.run("scripted", destination=tmp_path / "again").state == "succeeded"
