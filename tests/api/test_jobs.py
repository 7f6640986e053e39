"""The HTTP contract, against a real daemon."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE_SECONDS, metric, wait_until
from tests.support.scripted import HELD_AT, assert_whole, entries, hold

CHECKPOINT = Path(__file__).parents[1] / "data/z2-bf16-dp3-groups/checkpoint"
JSON = {"Content-Type": "application/json"}


def assert_problem(response, status, field=None):
    body = response.json()
    assert (response.status_code, body["status"]) == (status, status), body
    assert response.headers["Content-Type"] == "application/problem+json"
    assert all(body[member] for member in ("type", "title", "detail"))
    assert field is None or field in [error["field"] for error in body["errors"]]


def test_a_posted_conversion_ends_in_a_universal_checkpoint(daemon):
    shutil.copytree(CHECKPOINT, daemon.folder / "run/checkpoint")
    request = {"source": "run/checkpoint", "destination": "run/universal", "format": "universal"}
    posted = daemon.http.post("/v1/jobs", json={"kind": "convert", **request})
    assert (posted.status_code, posted.json()["state"]) == (202, "queued")
    assert {"phase", "done", "total", "unit", "rate", "eta_seconds"} <= {*posted.json()["progress"]}
    job = daemon.http.get(posted.headers["Location"], params={"wait": 50}).json()
    assert (job["state"], job["error"]) == ("succeeded", None)
    assert job["progress"]["done"] == job["progress"]["total"] > 0
    assert list(daemon.folder.glob("run/universal/zero/*/fp32.pt"))
    assert (daemon.folder / "run/latest_universal").read_text().strip() == "universal"


def test_a_long_poll_waits_for_the_end_or_with_an_etag_for_a_change(daemon, name):
    path = f"/v1/jobs/{hold(daemon, name, f'{name}.gate').id}"
    running = daemon.http.get(path, params={"wait": 0.1})
    assert (running.json()["state"], running.json()["progress"]["done"]) == ("running", HELD_AT)
    known = {"If-None-Match": running.headers["ETag"]}
    for wait in (0, 0.3):
        assert daemon.http.get(path, params={"wait": wait}, headers=known).status_code == 304
    with ThreadPoolExecutor() as threads:
        change, end = (
            threads.submit(daemon.http.get, path, params={"wait": 300}, headers=headers)
            for headers in (known, {})
        )
        wait_until(lambda: metric(daemon, "shardmill_waiting_polls") == 2)
        (daemon.folder / f"{name}.gate").touch()
        assert change.result().status_code == 200
        assert change.result().headers["ETag"] != running.headers["ETag"]
        assert end.result().json()["state"] == "succeeded"


def test_cancel_removes_the_work_and_retry_runs_the_job_again(daemon, name):
    (folder := daemon.folder / name).mkdir()
    job = hold(daemon, folder / "out", folder / "gate")
    assert_problem(daemon.http.delete(f"/v1/jobs/{job.id}"), 409)
    assert_problem(daemon.http.post(f"/v1/jobs/{job.id}/retry"), 409)
    for _ in range(2):
        assert daemon.http.post(f"/v1/jobs/{job.id}/cancel").json()["cancel_requested"]
    assert daemon.client.wait(job, PATIENCE_SECONDS).state == "cancelled"
    assert entries(folder) == []
    (folder / "gate").touch()
    assert daemon.http.post(f"/v1/jobs/{job.id}/retry").json()["id"] == job.id
    assert_whole(folder / "out", daemon.client.wait(job, PATIENCE_SECONDS).result)
    assert_problem(daemon.http.post(f"/v1/jobs/{job.id}/cancel"), 409)
    assert daemon.http.delete(f"/v1/jobs/{job.id}").status_code == 204
    assert_problem(daemon.http.get(f"/v1/jobs/{job.id}"), 404)
    assert entries(folder) == ["out"]


def test_a_repeated_post_with_an_idempotency_key_gives_the_same_job(daemon, name):
    def post(destination):
        body = {"kind": "scripted", "destination": destination}
        return daemon.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": name})

    first, again = post(name), post(name)
    assert again.json()["id"] == first.json()["id"]
    assert again.headers["Idempotent-Replayed"] == "true"
    assert_problem(post(f"{name}-other"), 422)


def test_lists_are_filtered_and_paged_newest_first(daemon):
    made = [daemon.run("verify", source=f"missing-{number}").id for number in range(5)]
    listed, query = [], {"kind": "verify", "state": ["running", "failed,queued"], "limit": 2}
    for _ in range(3):
        page = daemon.http.get("/v1/jobs", params=query).json()
        listed += [job["id"] for job in page["jobs"]]
        query["cursor"] = page["next_cursor"]
    assert (listed, page["next_cursor"]) == (made[::-1], None)
    assert daemon.client.list(kind="verify", state="succeeded").jobs == []


def test_findings_are_kept_beside_the_error(daemon, name):
    job = daemon.run("scripted", destination=name, fault="findings", text="NaN in layer 3")
    assert (job.state, job.error.type) == ("failed", "urn:shardmill:damaged-file")
    assert (job.result["text"], job.warnings) == ("NaN in layer 3", ["NaN in layer 3"])


def test_a_source_that_is_not_ready_has_a_type_of_its_own(daemon, name):
    job = daemon.run("scripted", destination=name, fault="not-ready")
    assert job.error.type == "urn:shardmill:not-ready"


def test_a_dry_run_goes_ahead_although_a_job_has_its_destination(daemon, name):
    shutil.copytree(CHECKPOINT, daemon.folder / name / "run")
    holder = hold(daemon, f"{name}/out", f"{name}/gate")
    job = daemon.run("convert", source=f"{name}/run", destination=f"{name}/out", dry_run=True)
    assert job.result["writes"], job.error
    (daemon.folder / name / "gate").touch()
    assert_whole(daemon.folder / name / "out", daemon.client.wait(holder, PATIENCE_SECONDS).result)


def test_a_bug_is_logged_with_its_job_and_without_credentials(daemon, name):
    job = daemon.run("scripted", destination=name, fault="bug")
    assert job.error.type == "urn:shardmill:internal-error"
    assert "Traceback" not in job.error.detail
    assert f"job={job.id} the job crashed\n    Traceback" in daemon.log
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in job.model_dump_json() + daemon.log


def test_a_users_text_forges_no_log_line(daemon, name):
    text = "\n2030-01-01 INFO forged \x1b[2J"
    job = daemon.run("scripted", destination=name, fault="error", text=text)
    assert text in job.error.detail
    wait_until(lambda: r"\n2030-01-01 INFO forged \x1b[2J" in daemon.log)
    assert "\x1b" not in daemon.log + daemon.http.get(f"/v1/jobs/{job.id}").text


def convert(**fields):
    return json.dumps({"kind": "convert", "source": "a", "destination": "b", **fields})


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ("", 400, None),
        ("{", 400, None),
        (b'{"kind": "\xff"}', 400, None),
        pytest.param("[" * 100_000, 400, None, id="deep"),
        ("[]", 422, None),
        ("{}", 422, "kind"),
        ('{"kind": "convert"}', 422, "destination"),
        (convert(format="onnx"), 422, "format"),
        (convert(format="zero"), 422, "dp"),
        (convert(overwrite="false"), 422, "overwrite"),
        (convert(priority=10**30), 422, "priority"),
        (convert(aws_secret_access_key="x"), 422, "aws_secret_access_key"),
        (convert(labels={"a=b": "c"}), 422, "labels"),
        (convert(labels={"step": 5}), 422, "labels"),
        (convert(labels={"a": "b" * 256}), 422, "labels"),
        (convert(labels={f"a{number}": "" for number in range(33)}), 422, "labels"),
        (convert(labels={"from": "https://a.example/b?sig=hunter2"}), 422, "labels"),
        (convert(parent="0" * 32), 422, "parent"),
        (convert(webhook="http://127.0.0.1:9"), 422, "webhook"),
        (convert(source=""), 422, "source"),
        (convert(source="a\0b"), 422, "source"),
        (convert(source="~a\0b"), 422, "source"),
        pytest.param(convert(source="a/" * 3000), 422, "source", id="long"),
        (convert(source="ftp://bucket/a"), 422, "source"),
        (convert(source="s3://key:hunter2@bucket/a"), 422, "source"),
    ],
)
def test_a_wrong_body_is_refused_by_field(daemon, body, status, field):
    response = daemon.http.post("/v1/jobs", content=body, headers=JSON)
    assert_problem(response, status, field)
    assert "hunter2" not in response.text + daemon.log


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1/jobs?limit=0", 422),
        ("GET", "/v1/jobs?state=done", 422),
        ("GET", "/v1/jobs?status=failed", 422),
        *(("GET", f"/v1/jobs?{name}=", 422) for name in ("label", "source", "parent")),
        ("GET", "/v1/jobs?source=ftp://a", 422),
        ("GET", "/v1/jobs?cursor=99999999999999999999", 422),
        ("GET", f"/v1/jobs/{'0' * 32}?wait=nan", 422),
        ("GET", f"/v1/jobs/{'0' * 32}?wait=5", 404),
        ("POST", "/v1/jobs/%00/cancel", 404),
        ("GET", "/v2/jobs", 404),
        ("PUT", "/v1/jobs", 405),
        ("POST", "/v1/jobs", 415),
    ],
)
def test_a_wrong_call_is_a_problem(daemon, method, path, status):
    assert_problem(daemon.http.request(method, path), status)


def test_head_works_and_a_wrong_method_is_told_the_right_ones(daemon):
    assert daemon.http.head("/healthz").status_code == 200
    assert daemon.http.put("/v1/jobs").headers["Allow"] == "GET, POST"


def test_metrics_count_jobs_and_requests_under_bounded_labels(daemon, name):
    ended = 'shardmill_jobs_finished_total{kind="scripted",state="succeeded"}'
    wait_until(lambda: metric(daemon, "shardmill_running_jobs") == 0)
    before = metric(daemon, ended)
    job = daemon.run("scripted", destination=name)
    assert metric(daemon, ended) == before + 1
    assert metric(daemon, 'shardmill_job_bytes_total{direction="written"}') > 0
    text = daemon.http.get("/metrics").text
    assert 'route="/v1/jobs/{id}"' in text
    assert job.id not in text
