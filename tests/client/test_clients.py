"""Both clients, against a real daemon and against a server that misbehaves."""

import asyncio
import inspect
import json
import time
from contextlib import contextmanager

import numpy as np
import pytest

from shardmill import (
    APIError,
    AsyncClient,
    Client,
    ConvertRequest,
    DaemonUnreachableError,
    ShardmillError,
)
from shardmill.api.examples import JOB, PROBLEM
from tests.support.daemon import PATIENCE_SECONDS, Daemon
from tests.support.http_mock import Answer, serving
from tests.support.scripted import HELD_AT, MAIN, assert_whole, hold


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), module=MAIN) as started:
        yield started


@pytest.fixture(params=[Client, AsyncClient])
def connect(request):
    """Gives `call(method, ...)`, so that one test drives either client."""

    @contextmanager
    def connected(url, **options):
        with asyncio.Runner() as runner:
            client = request.param(url, **options)

            def call(method, *arguments, **named):
                value = getattr(client, method)(*arguments, **named)
                assert inspect.isawaitable(value) == (request.param is AsyncClient)
                return runner.run(value) if inspect.isawaitable(value) else value

            yield call
            call("close" if request.param is Client else "aclose")

    return connected


@contextmanager
def answering(*answers):
    """A server that gives each (status, body, headers) in turn; None drops the connection."""
    waiting, received = list(answers), []

    def respond(request):
        received.append((time.monotonic(), request.headers, request.body))
        if not (answer := waiting.pop(0)):
            raise ConnectionError
        status, content, headers = answer
        return Answer(status, json.dumps(content).encode(), headers)

    with serving(respond) as port:
        yield f"127.0.0.1:{port}", received


def test_a_jobs_whole_life(daemon, connect, tmp_path):
    folder = daemon.folder / tmp_path.name
    with connect(daemon.url) as call:
        job = call("submit", "scripted", destination=folder / "out", gate=folder / "gate")
        with pytest.raises(TimeoutError, match=job.id):
            call("wait", job, 0.2)
        call("cancel", job.id)
        assert call("wait", job).state == "cancelled"
        assert job.id in [each.id for each in call("list", state=["cancelled"])]
        call("retry", job)

        def open_gate(seen):
            if seen.state == "running" and seen.progress.done == HELD_AT:
                (folder / "gate").touch()

        job = call("wait", job, PATIENCE_SECONDS, on_progress=open_gate)
        assert_whole(folder / "out", job.result)
        call("delete", job)
        for missing in (job, "..", "a/b?c", ""):
            with pytest.raises(APIError) as caught:
                call("get", missing)
            assert caught.value.status == 404


def test_a_refusal_names_its_fields(daemon, connect):
    with connect(daemon.url) as call, pytest.raises(APIError) as caught:
        call("submit", {"kind": "convert", "source": "a"}, format="onnx", dp=np.int64(2), dst="b")
    assert set(caught.value.errors) == {"destination", "format", "dst"}
    assert "its fields are source" in caught.value.detail


def test_a_wait_outlasts_a_restart(daemon):
    job = hold(daemon, "restarted", "restarted.gate")

    def restart_once(_job):
        if not (gate := daemon.folder / "restarted.gate").exists():
            daemon.kill()
            gate.touch()
            daemon.launch()

    assert daemon.client.wait(job, PATIENCE_SECONDS, on_progress=restart_once).attempts == 2


def test_a_submission_is_repeated_under_one_key_no_sooner_than_retry_after(connect):
    answers = [(429, PROBLEM, {"Retry-After": "1"}), None, (202, {**JOB, "new_field": 1}, {})]
    with answering(*answers) as (url, received), connect(url) as call:
        job = call("submit", ConvertRequest(source="a", destination="b", overwrite=True))
    times, headers, bodies = zip(*received, strict=True)
    assert times[1] - times[0] >= 1
    assert len({each["Idempotency-Key"] for each in headers}) == 1
    sent = {"kind": "convert", "source": "a", "destination": "b", "overwrite": True}
    assert (json.loads(bodies[2]), job.id) == (sent, JOB["id"])


def test_a_wait_longer_than_the_clients_patience_is_not_begun(connect):
    busy = answering((429, PROBLEM, {"Retry-After": "3600"}))
    with busy as (url, _), connect(url) as call, pytest.raises(APIError) as caught:
        call("list")
    assert caught.value.status == 429


def test_a_waits_time_limit_also_ends_its_retries(connect):
    busy = answering((503, PROBLEM, {"Retry-After": "60"}))
    with busy as (url, _), connect(url) as call, pytest.raises(TimeoutError, match="ran out"):
        call("wait", "abc", 30)


def test_a_change_that_may_have_arrived_is_not_sent_again(connect):
    with answering((200, JOB, {}), None) as (url, received), connect(url) as call:
        job = call("get", "abc")
        with pytest.raises(DaemonUnreachableError):
            call("retry", job)
    assert len(received) == 2


def test_the_blocking_client_retries_inside_an_event_loop():
    async def as_in_a_notebook(url):
        with Client(url) as client:
            return client.get("abc")

    with answering((503, PROBLEM, {}), (200, JOB, {})) as (url, _):
        assert asyncio.run(as_in_a_notebook(url)).id == JOB["id"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [(None, DaemonUnreachableError), ((200, "<html>", {}), APIError), ((404, {}, {}), APIError)],
)
def test_a_server_that_is_no_daemon_is_named_at_once(connect, answer, error):
    with (
        answering(answer) as (url, received),
        connect(url) as call,
        pytest.raises(error, match=f"{url}.*check the address"),
    ):
        call("list")
    assert len(received) == 1


@pytest.mark.parametrize("url", ["ftp://a", "http://", "http://me:hunter2@a", "a:99999", "a:b"])
def test_a_wrong_address_is_refused_without_an_echo(url):
    with pytest.raises(ShardmillError, match="must look like") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)
