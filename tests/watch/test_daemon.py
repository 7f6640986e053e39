"""A watch as a daemon's job, and as a command."""

import json
import os
import signal
import subprocess
import sys

import pytest

from shardmill import APIError, WatchRequest
from tests.jobs.conftest import postgres_server  # noqa: F401
from tests.support.daemon import Daemon, wait_until
from tests.support.jobs import shardmill
from tests.support.scripted import MAIN, hold
from tests.watch.runs import TAG, names, save

FIELDS = {"source": "run", "destination": "eval/{step}", "format": "torch", "interval": 0.1}


def wait_for(daemon, watch, expected):
    def states():
        job = daemon.client.get(watch)
        assert not job.error
        return {step.step: step.state for step in job.steps}

    wait_until(lambda: states() == expected, expected)
    return daemon.client.get(watch)


def test_a_watch_takes_no_slot_outlasts_a_stop_and_is_cancelled_with_its_job(tmp_path):
    with Daemon(tmp_path, "--max-running", 1, module=MAIN) as daemon:
        client = daemon.client
        watch = client.submit(WatchRequest(**FIELDS), labels={"run": "a"}, priority=-3)
        wait_until(lambda: "does not exist" in str(client.get(watch).warnings))
        save(TAG, tmp_path / "run/global_step1")
        seen = wait_for(daemon, watch, {1: "converted"})
        (job,) = client.list(parent=watch.id)
        assert (job.id, job.labels, job.priority) == (seen.steps[0].job, {"run": "a"}, -3)
        assert (seen.state, seen.warnings, seen.progress.done) == ("running", [], 1)
        assert seen.seconds_running > 0
        assert daemon.stop() == 0
        save(TAG, tmp_path / "run/global_step2")
        wait_for(daemon.start(), watch, {1: "converted", 2: "converted"})

        blocker = hold(daemon, "blocker")
        save(TAG, tmp_path / "run/global_step3")
        wait_until(lambda: client.list(parent=watch.id, state="queued").jobs)
        assert client.wait(client.cancel(watch), 60).state == "cancelled"
        states = [job.state for job in client.list(parent=watch.id)]
        assert states == ["cancelled", "succeeded", "succeeded"]
        client.cancel(blocker)
        client.retry(watch)
        wait_for(daemon, watch, dict.fromkeys([1, 2, 3], "converted"))
        shown = shardmill("jobs", "show", watch.id[:8], "--server", daemon.url).stdout
        assert [line.split()[:2] for line in shown.splitlines()[-3:]] == [
            [step, "converted"] for step in "123"
        ]
    assert "Traceback" not in daemon.log and "died" not in daemon.log


def test_the_roots_confine_a_watch_and_each_of_its_destinations(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "eval").mkdir(parents=True)
    outside.mkdir()
    (root / "eval/1").symlink_to(outside)
    for step in (1, 2):
        save(TAG, root / f"run/global_step{step}")
    (root / "run/global_step3").symlink_to(TAG)
    with Daemon(root, "--state-dir", root / "state7") as daemon:
        flags = ["--format=torch", "--interval=0.1", "--detach", "--server", daemon.url]
        watch = shardmill("watch", "run", "eval/{step}", *flags, cwd=root).stdout.strip()
        refusals = [
            (403, {"source": outside}),
            (403, {"destination": "../{step}"}),
            (403, {"destination": "state{step}"}),
            (409, {}),
            (422, {"destination": "eval"}),
            *((422, {name: 0}) for name in ("keep", "every", "interval")),
            (422, {"tag": "global_step1"}),
            (422, {"on_done": "true"}),
        ]
        for status, change in refusals:
            with pytest.raises(APIError) as refusal:
                daemon.client.submit("watch", **FIELDS | change)
            assert refusal.value.status == status, change
        wait_until(lambda: (root / "eval/2").exists())
        warnings = wait_until(lambda: len(w := daemon.client.get(watch).warnings) == 2 and w)
    assert all("outside the daemon's roots" in warning for warning in warnings)
    assert names(outside) == [] and names(root / "eval") == ["1", "2"]


def test_one_of_two_daemons_has_the_watch_and_the_other_takes_it_over(tmp_path, postgres_server):  # noqa: F811
    flags = ["--database-url", postgres_server.new_database(), "--root", tmp_path]
    flags += ["--lease-seconds", 4]
    fields = FIELDS | {"source": tmp_path / "run", "destination": tmp_path / "eval/{step}"}
    with Daemon(tmp_path / "a", *flags) as first:
        watch = first.client.submit("watch", **fields)
        save(TAG, tmp_path / "run/global_step1")
        wait_for(first, watch, {1: "converted"})
        with Daemon(tmp_path / "b", *flags) as second:
            first.process.send_signal(signal.SIGSTOP)
            save(TAG, tmp_path / "run/global_step2")
            wait_for(second, watch, {1: "converted", 2: "converted"})
            first.process.send_signal(signal.SIGCONT)
            save(TAG, tmp_path / "run/global_step3")
            wait_for(first, watch, dict.fromkeys([1, 2, 3], "converted"))
            assert first.client.wait(first.client.cancel(watch), 60).state == "cancelled"
            assert [job.state for job in first.client.list(parent=watch.id)] == ["succeeded"] * 3


HOOK = """
import json, os, sys
folder, step = sys.argv[2:]
assert [folder, step] == [os.environ["SHARDMILL_FOLDER"], os.environ["SHARDMILL_STEP"]]
print(json.dumps([step, sorted(os.listdir(folder))]), file=open(sys.argv[1], "a"))
sys.exit(step == "1")
"""


def test_the_command_calls_its_hook_for_each_step_and_goes_on_after_a_stop(tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    (log := tmp_path / "the log").touch()
    out = tmp_path / "$(touch injected); 'x"
    command = [sys.executable, "-m", "shardmill", "watch", "run", f"{out}/{{step}}", "--json"]
    command += ["--format=torch", "--keep=1", "--interval=0.1", "--workers=1"]
    command += ["--on-done", f"{sys.executable} hook.py 'the log'"]

    def watch(steps, stop):
        for step in steps:
            save(TAG, tmp_path / f"run/global_step{step}")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
            try:
                wait_until(lambda: log.read_text().count("\n") >= step or process.poll())
                wait_until(lambda: process.poll() or names(out) == [str(step)])
            finally:
                process.send_signal(stop)
            printed, errors = process.communicate()
        assert process.returncode == 128 + stop, errors
        assert [json.loads(line)["step"] for line in printed.splitlines()] == steps
        return errors

    assert "step 1: --on-done ended with status 1" in watch([1, 2, 3], signal.SIGTERM)
    watch([4], signal.SIGINT)
    calls = list(map(json.loads, log.read_text().splitlines()))
    assert calls == [[step, ["pytorch_model.bin", "shardmill.json"]] for step in "1234"]
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_hooks_that_a_stop_cut_short_run_at_the_next_start(stop, tmp_path):
    for step in (1, 2, 3):
        save(TAG, tmp_path / f"run/global_step{step}")
    (log := tmp_path / "log").touch()
    command = [sys.executable, "-m", "shardmill", "watch", "run", "eval/{step}", "--keep=1"]
    command += ["--format=torch", "--interval=0.1", "--workers=1", "--on-done"]

    def watch(then, is_due):
        hook = f"""sh -c 'test -f "$0/pytorch_model.bin" && echo $1 >>log; {then}'"""
        with subprocess.Popen([*command, hook], cwd=tmp_path, start_new_session=True) as process:
            try:
                wait_until(lambda: process.poll() or is_due())
            finally:
                os.killpg(process.pid, stop)
        return log.read_text().split()

    def is_held_at_the_second():
        is_converted = (tmp_path / "eval/3/shardmill.json").exists()
        return is_converted and not any(tmp_path.glob("eval/*-work")) and "2" in log.read_text()

    assert watch("test $1 = 1 || exec sleep 600", is_held_at_the_second) == ["1", "2"]
    assert watch("true", lambda: names(tmp_path / "eval") == ["3"]) == ["1", "2", "2", "3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval"], "needs {step}"),
        (["{step}", "--on-done", "no-such-program"], "a program that can be run"),
        (["{step}", "--on-done", "true", "--server", "127.0.0.1:1"], "not with --server"),
    ],
)
def test_a_wrong_command_is_refused_at_once(arguments, message, tmp_path):
    done = shardmill("watch", "run", *arguments, cwd=tmp_path, timeout=60)
    assert done.returncode == 2 and message in done.stderr
