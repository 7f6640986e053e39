"""Real daemons that are killed, stopped and overloaded."""

import os
import signal

import psutil
import pytest

from shardmill.jobs.leases import MOST_CRASHES
from tests.support.daemon import PATIENCE_SECONDS, Daemon, wait_until
from tests.support.scripted import MAIN, TASKS, assert_whole, entries, held, hold


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path, "--max-running", 2, module=MAIN) as started:
        yield started


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_restart_after_kill_finishes_running_and_queued_jobs(tmp_path):
    with Daemon(tmp_path, "--max-running", 1, module=MAIN) as daemon:
        running = hold(daemon, "first")
        queued = daemon.client.submit("scripted", destination="second")
        workers = daemon.workers()
        daemon.process.kill()  # the daemon alone
        wait_until(lambda: all(map(has_ended, workers)), "the workers to end")
        assert workers
        assert not (tmp_path / "first").exists()
        (tmp_path / "gate").touch()
        daemon.start()
        ended = [daemon.client.wait(job, PATIENCE_SECONDS) for job in (running, queued)]
    assert [(job.state, job.attempts) for job in ended] == [("succeeded", 2), ("succeeded", 1)]
    for job in ended:
        assert_whole(job.request["destination"], job.result)
    assert entries(tmp_path) == ["first", "second"]


def test_sigterm_leaves_a_job_resumable_and_is_no_crash(daemon, tmp_path):
    job = hold(daemon, "out")
    workers = daemon.workers()
    os.killpg(daemon.process.pid, signal.SIGTERM)  # as systemd does
    assert daemon.process.wait(PATIENCE_SECONDS) == 0
    assert all(map(has_ended, workers))
    (tmp_path / "gate").touch()
    job = daemon.start().client.wait(job, PATIENCE_SECONDS)
    assert_whole(tmp_path / "out", job.result)
    assert job.result["stats"]["skipped_tasks"] == TASKS - 1
    assert "died" not in daemon.log
    assert "Traceback" not in daemon.log


@pytest.mark.slow
def test_a_job_that_keeps_killing_the_daemon_fails_and_its_neighbour_does_not(daemon, tmp_path):
    innocent = hold(daemon, "innocent")
    daemon.client.submit("scripted", destination="x", fault="kill-daemon")
    deaths = 0
    while True:
        wait_until(lambda: daemon.process.poll() is not None or " failed after" in daemon.log)
        if daemon.process.poll() is None:
            break
        deaths += 1
        assert deaths <= MOST_CRASHES
        if deaths == 2:  # from now on the two are run one at a time
            (tmp_path / "gate").touch()
        daemon.launch()
    assert deaths == MOST_CRASHES
    (guilty,) = daemon.client.list(state="failed").jobs
    assert guilty.error.type == "urn:shardmill:daemon-crashed"
    assert daemon.client.wait(innocent, PATIENCE_SECONDS).state == "succeeded"
    assert entries(tmp_path) == ["innocent"]


def test_a_task_that_kills_its_workers_harms_no_other_job(daemon, tmp_path):
    other = hold(daemon, "other")
    job = daemon.run("scripted", destination="out", fault="kill-worker")
    assert "lost its worker" in job.error.detail
    (tmp_path / "gate").touch()
    assert daemon.client.wait(other, PATIENCE_SECONDS).state == "succeeded"
    assert entries(tmp_path) == ["other"]


@pytest.mark.slow
def test_a_small_job_passes_huge_ones_that_hold_every_slot(daemon, tmp_path):
    huge = [hold(daemon, name) for name in ("a", "b")]
    assert daemon.run("scripted", destination="small").state == "succeeded"
    wait_until(lambda: all(held(daemon, job) for job in huge), "both to run again")
    (tmp_path / "gate").touch()
    ended = [daemon.client.wait(job, PATIENCE_SECONDS) for job in huge]
    assert [job.attempts for job in ended] == [1, 2]
    assert ended[1].result["stats"]["skipped_tasks"] == TASKS - 1
    assert entries(tmp_path) == ["a", "b", "small"]


def test_cancelling_an_interrupted_job_removes_its_work_while_the_slots_are_full(tmp_path):
    with Daemon(tmp_path, "--max-running", 1, module=MAIN) as daemon:
        interrupted = hold(daemon, "interrupted")
        urgent = daemon.client.submit("scripted", destination="urgent", gate="gate", priority=1)
        daemon.kill()
        daemon.start()
        wait_until(lambda: held(daemon, urgent))
        assert daemon.client.get(interrupted).state == "queued"
        daemon.client.cancel(interrupted)
        assert daemon.client.wait(interrupted, PATIENCE_SECONDS).state == "cancelled"
        (tmp_path / "gate").touch()
        daemon.client.wait(urgent, PATIENCE_SECONDS)
    assert entries(tmp_path) == ["urgent"]
