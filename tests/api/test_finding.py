"""Labels, filters and prefixes of ids, through the API, the SDK and the command line."""

import json
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from shardmill import APIError
from shardmill.cli import jobs
from tests.support.jobs import shardmill
from tests.support.scripted import hold

AWKWARD = "a=b, 'c' & 100% 日本語"


@pytest.fixture
def command(daemon):
    def run(*words):
        return CliRunner().invoke(jobs.command, [*words, "--server", daemon.url])

    return run


def ids(page):
    return [job.id for job in page]


def test_jobs_are_found_by_label_and_source(daemon, command, monkeypatch):
    first = daemon.run("inspect", source="runs/a/step-1", labels={"team": "eval", "note": AWKWARD})
    second = daemon.run("inspect", source="runs/ab", labels={"team": "train"})
    merged = daemon.run("merge", source=["data/x", "runs/a/y"], destination="data/all")
    assert (first.labels["note"], merged.labels) == (AWKWARD, {})
    listed = daemon.client.list
    assert ids(listed(labels={"team": None})) == [second.id, first.id]
    assert ids(listed(labels={"team": "eval", "note": AWKWARD})) == [first.id]
    assert ids(listed(labels={"team": "train", "note": None})) == []
    assert ids(listed(source="runs/a/")) == [merged.id, first.id]
    assert ids(listed(source=daemon.folder / "runs", kind="inspect")) == [second.id, first.id]

    monkeypatch.chdir(daemon.folder.parent)  # a relative path starts from the user's folder
    filters = ["--source", f"{daemon.folder.name}/runs", "--label", "team"]
    _, row = command("list", *filters, "--label", f"note={AWKWARD}").stdout.splitlines()
    assert row.startswith(first.id) and row.endswith(f"team=eval note={AWKWARD}")
    assert "team=train" in command("show", second.id).stdout
    assert command("list", "--label", "team=eval", "--label", "team=train").exit_code == 2


def test_a_command_labels_its_job(daemon):
    def submit(*flags):
        return shardmill("inspect", daemon.folder / "labelled", *flags)

    job_id = submit("--label", f"note={AWKWARD}", "--server", daemon.url, "--detach").stdout.strip()
    assert daemon.client.get(job_id).labels == {"note": AWKWARD}
    assert "takes NAME=VALUE" in submit("--label", "note", "--server", daemon.url).stderr
    assert "goes with --server" in submit("--label", "a=b").stderr


def test_labels_belong_to_an_idempotent_request_and_outlast_a_retry(daemon, name):
    fields = {"source": name, "idempotency_key": name}
    job = daemon.run("inspect", **fields, labels={"try": "1"})
    with pytest.raises(APIError, match="different request"):
        daemon.client.submit("inspect", **fields, labels={"try": "2"})
    assert daemon.client.retry(job).labels == {"try": "1"}


def test_a_unique_prefix_works_wherever_the_id_does(daemon, command, name):
    job, child = hold(daemon, name, f"{name}.gate"), daemon.run("inspect", source=name)
    with closing(sqlite3.connect(daemon.state / "jobs.sqlite3", 60)) as database, database:
        database.execute("UPDATE jobs SET parent = ? WHERE id = ?", [job.id, child.id])
    client, short = daemon.client, job.id[:10]
    assert [(each.id, each.parent) for each in client.list(parent=short)] == [(child.id, job.id)]
    assert child.id in command("list", "--parent", short).stdout
    assert client.get(short).id == client.cancel(short).id == job.id
    assert client.wait(short).state == "cancelled"
    (daemon.folder / f"{name}.gate").touch()
    assert client.retry(short).id == job.id
    assert json.loads(command("wait", short, "--json").stdout)["state"] == "succeeded"
    assert command("delete", short).stdout == f"{job.id} deleted\n"
    assert ids(client.list(parent=job)) == [child.id]


def test_an_ambiguous_prefix_changes_nothing(daemon):
    by_first_digit = {}
    while (job := daemon.run("inspect", source="twin")).id[0] not in by_first_digit:
        by_first_digit[job.id[0]] = job
    for call in (daemon.client.get, daemon.client.delete, daemon.client.retry):
        with pytest.raises(APIError, match="several ids start with") as refusal:
            call(job.id[0])
        assert refusal.value.status == 409
    for wildcard in ("%", "_", f"{job.id}0"):
        with pytest.raises(APIError, match="no job"):
            daemon.client.get(wildcard)
    assert daemon.client.get(job).attempts == daemon.client.get(by_first_digit[job.id[0]]).attempts
