"""What every job command does, embedded and through a daemon, and `shardmill jobs`."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shardmill import Job
from shardmill.cli.progress import describe_progress
from tests.support.daemon import PATIENCE_SECONDS, Daemon
from tests.support.scripted import MAIN, TASKS, assert_whole, entries, hold

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", MAIN]
TOKEN = "token-of-the-daemon"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    with Daemon(folder, "--root", folder.parent, token=TOKEN, module=MAIN) as started:
        yield started


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("SHARDMILL_WORKERS", "2")


@pytest.fixture
def remote(daemon, monkeypatch):
    monkeypatch.setenv("SHARDMILL_SERVER", daemon.url)
    monkeypatch.setenv("SHARDMILL_TOKEN", TOKEN)


@pytest.fixture(params=["embedded", "server"])
def either_way(request):
    if request.param == "server":
        request.getfixturevalue("remote")


def run(*arguments, status=0):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def signal_at_the_gate(number):
    """Run a held job on a terminal, and signal it as a terminal does once its bar shows that."""
    screen, terminal = pty.openpty()
    command = [*COMMAND, "scripted", "out", "--gate", "gate"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}

    def as_in_the_foreground():
        signal.signal(number, signal.SIG_DFL)

    options = {"env": environment, "process_group": 0, "preexec_fn": as_in_the_foreground}
    with subprocess.Popen(command, stderr=terminal, **options) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"87%  350 B of 400 B" not in shown:
                shown += os.read(screen, 4096)
            os.killpg(process.pid, number)
            return process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()
            os.close(screen)


@pytest.mark.usefixtures("either_way")
def test_stdout_holds_the_result_alone_and_no_text_drives_the_terminal():
    done = run("scripted", "out", "--quiet", "--text", "a\x1b[2J[red]")
    stamp, text = done.stdout.split()
    assert_whole("out", {"stamp": stamp})
    assert (text, done.stderr) == (r"a\x1b[2J[red]", "warning: a\\x1b[2J[red]\n")


@pytest.mark.usefixtures("either_way")
def test_json_is_the_whole_job():
    printed = json.loads(run("scripted", "out", "--json").stdout)
    job = Job.model_validate({**printed, "id": printed["id"] or "embedded"})
    assert (job.state, job.model_extra) == ("succeeded", {})
    assert_whole(job.request["destination"], job.result)


@pytest.mark.usefixtures("either_way")
def test_findings_are_shown_beside_the_error():
    arguments = ["scripted", "out", "--fault", "findings", "--text", "NaN"]
    done = run(*arguments, status=1)
    assert done.stdout.endswith(" NaN\n")
    assert done.stderr.endswith("error: 1 problem was found\n")
    job = json.loads(run(*arguments, "--json", status=1).stdout)
    assert (job["state"], job["result"]["text"]) == ("failed", "NaN")
    assert entries(".") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ftp://a/b"], "ftp:// is not supported"),
        (["out", "--detach"], "goes with --server"),
        (["out", "--ray-address", "a:1"], "goes with --engine ray"),
        (["out", "--server", "ftp://a"], "must look like"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message):
    done = run("scripted", *arguments, "--json", status=2)
    assert message in done.stderr
    assert json.loads(done.stdout)["error"]["type"] == "urn:shardmill:invalid-request"


@pytest.mark.usefixtures("remote")
def test_a_daemons_refusals_are_messages():
    assert "priority" in run("scripted", "out", "--priority", "101", status=2).stderr
    assert "SHARDMILL_TOKEN" in run("jobs", "list", "--token", "wrong", status=1).stderr


def test_a_full_disk_under_stdout_is_a_message(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "w") as full:
        command = [*COMMAND, "scripted", "out", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_ctrl_c_cancels_and_removes_the_work():
    assert signal_at_the_gate(signal.SIGINT) == 130
    assert entries(".") == []


def test_after_sigterm_the_same_command_resumes():
    assert signal_at_the_gate(signal.SIGTERM) == 143
    assert not Path("out").exists()
    Path("gate").touch()
    result = json.loads(run("scripted", "out", "--gate", "gate", "--json").stdout)["result"]
    assert_whole("out", result)
    assert result["stats"]["skipped_tasks"] == TASKS - 1
    assert entries(".") == ["out"]


@pytest.mark.usefixtures("remote")
def test_ctrl_c_leaves_a_daemons_job_running(daemon):
    assert signal_at_the_gate(signal.SIGINT) == 130
    Path("gate").touch()
    job = daemon.client.wait(daemon.client.list(limit=1).jobs[0], PATIENCE_SECONDS)
    assert_whole("out", job.result)


@pytest.mark.usefixtures("remote")
def test_the_jobs_commands(daemon, tmp_path):
    job_id = hold(daemon, tmp_path / "out", tmp_path / "gate").id
    newer = run("scripted", "newer", "--detach").stdout.strip()
    assert "87%  350 B of 400 B" in run("jobs", "show", job_id).stdout
    assert "still running" in run("jobs", "wait", job_id, "--timeout", "0", status=1).stderr
    page = json.loads(run("jobs", "list", "--limit", "1", "--json").stdout)
    assert [job["id"] for job in page["jobs"]] == [newer]
    table = run("jobs", "list", "--state", "queued,running", "--cursor", page["next_cursor"])
    (row,) = table.stdout.splitlines()[1:]
    assert row.split()[:5] == [job_id, "scripted", "running", "write", "87%"]
    run("jobs", "cancel", job_id)
    assert "was cancelled" in run("jobs", "wait", job_id, status=1).stderr
    Path("gate").touch()
    run("jobs", "retry", job_id)
    assert_whole("out", {"stamp": run("jobs", "wait", job_id).stdout.strip()})
    run("jobs", "delete", job_id)
    assert "there is no job" in run("jobs", "show", job_id, status=1).stderr


def test_progress_reads_well():
    progress = {"done": 1500, "total": 6000, "unit": "documents", "rate": 1.2, "eta_seconds": 3750}
    assert describe_progress(progress) == "25%  1,500 of 6,000 documents  1/s  1:02:30 left"


def test_convert_imports_nothing_heavy():
    source = REPOSITORY / "tests/data/z2-bf16-dp3-groups/checkpoint"
    command = [sys.executable, "-X", "importtime", "-m", "shardmill", "convert", source, "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1].split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    heavy = {"numpy", "torch", "pydantic", "httpx", "rich", "obstore", "sqlalchemy", "fastapi"}
    assert not imported & heavy
