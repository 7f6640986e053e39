"""Limits, priorities and expiry, each set by its variable."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmill import APIError
from tests.support.daemon import PATIENCE_SECONDS, Daemon, metric, wait_until
from tests.support.scripted import MAIN, hold

SETTINGS = {
    "SHARDMILL_MAX_RUNNING": "1",
    "SHARDMILL_MAX_QUEUED": "2",
    "SHARDMILL_MAX_POLLS": "1",
    "SHARDMILL_MAX_BODY_SIZE": "1kB",
    "SHARDMILL_LOG_FORMAT": "json",
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), env=SETTINGS, module=MAIN) as started:
        yield started


def test_a_large_body_is_refused_with_or_without_a_length(daemon):
    with pytest.raises(APIError, match="over 1,000 bytes") as caught:
        daemon.client.submit("inspect", source="a" * 20_000_000)
    assert caught.value.status == 413
    chunks, headers = iter([b" " * 600] * 3), {"Content-Type": "application/json"}
    assert daemon.http.post("/v1/jobs", content=chunks, headers=headers).status_code == 413


def test_endless_headers_are_cut_off(daemon):
    with socket.create_connection(("127.0.0.1", daemon.port), PATIENCE_SECONDS) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"a" * 20_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_full_queue_answers_429_and_the_sdk_waits_its_turn(daemon):
    refused = 'shardmill_http_requests_total{method="POST",route="/v1/jobs",status="429"}'
    hold(daemon, "running", "queue.gate")
    low = daemon.client.submit("scripted", destination="low", priority=-1)
    high = daemon.client.submit("scripted", destination="high", priority=1)
    response = daemon.http.post("/v1/jobs", json={"kind": "scripted", "destination": "late"})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    with ThreadPoolExecutor() as threads:
        late = threads.submit(daemon.client.submit, "scripted", destination="late")
        wait_until(lambda: metric(daemon, refused) >= 2)
        (daemon.folder / "queue.gate").touch()
        late = late.result()
    high, low, late = (daemon.client.wait(job, PATIENCE_SECONDS) for job in (high, low, late))
    assert high.finished_at <= low.started_at
    assert late.state == "succeeded"


def test_waiting_polls_are_limited_and_a_client_that_leaves_frees_its_place(daemon):
    job = hold(daemon, "polled", "poll.gate")
    path = f"/v1/jobs/{job.id}"
    with socket.create_connection(("127.0.0.1", daemon.port)) as poll:
        poll.sendall(f"GET {path}?wait=300 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        wait_until(lambda: metric(daemon, "shardmill_waiting_polls") == 1)
        response = daemon.http.get(path, params={"wait": 1})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert daemon.http.get(path).status_code == 200
    wait_until(lambda: metric(daemon, "shardmill_waiting_polls") == 0)
    (daemon.folder / "poll.gate").touch()
    assert daemon.client.wait(job, PATIENCE_SECONDS).state == "succeeded"


def test_each_log_line_is_json_with_the_jobs_id(daemon):
    job = daemon.run("scripted", destination="logged")
    entries = [json.loads(line) for line in daemon.log.splitlines()]
    words = [entry["message"].split()[0] for entry in entries if entry.get("job_id") == job.id]
    assert sorted(words) == ["queued", "started", "succeeded"]


def test_finished_jobs_expire_and_their_output_stays(tmp_path):
    with Daemon(tmp_path, "--keep-days", 0.5 / 86_400, module=MAIN) as daemon:
        running = hold(daemon, "running")
        daemon.client.submit("scripted", destination="out")
        wait_until(lambda: [job.id for job in daemon.client.list().jobs] == [running.id])
    assert (tmp_path / "out/stamp").exists()
