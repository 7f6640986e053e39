"""Real daemons and a local receiver. The reference library judges the signatures."""

import base64
import threading
from contextlib import contextmanager

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from shardmill import JobSummary
from tests.support.daemon import PATIENCE_SECONDS, Daemon, metric, wait_until
from tests.support.http_mock import Answer, serving
from tests.support.scripted import MAIN, hold

SECRET, NEXT_SECRET, OTHER_SECRET = (
    "whsec_" + base64.b64encode(bytes([number]) * 32).decode() for number in (1, 251, 3)
)
SIGNING = {"SHARDMILL_WEBHOOK_SECRET": f"{SECRET} {NEXT_SECRET}"}


@contextmanager
def receiver(*statuses):
    """Answers with these in turn, and then with 204. None is no answer."""
    waiting, posts, closing = list(statuses), [], threading.Event()

    def respond(request):
        status = waiting.pop(0) if waiting else 204
        posts.append(request)
        if status is None:
            closing.wait()
            raise ConnectionError
        return Answer(status, headers={"Location": "/elsewhere"})

    with serving(respond) as port:
        try:
            yield f"http://127.0.0.1:{port}/hooks/hunter2", posts
        finally:
            closing.set()


def event(post, secret=SECRET):
    return Webhook(secret).verify(post.body, dict(post.headers))


def wait_for_delivery(daemon):
    wait_until(lambda: metric(daemon, "shardmill_waiting_notices") == 0, "the notices to go")


def test_every_ending_is_posted_signed_and_a_silent_webhook_holds_up_no_other(tmp_path):
    with receiver() as (url, posts), receiver(*[None] * 99) as (silent, _):
        flags = ["--webhook", silent, "--webhook", url, "--max-running", 1]
        with Daemon(tmp_path, *flags, env=SIGNING, module=MAIN) as daemon:
            ended = [daemon.run("scripted", destination="out", labels={"run": "日本語\n"})]
            ended += [daemon.run("scripted", destination="large", text="x" * 70_000)]
            ended += [daemon.run("scripted", destination="bad", fault="error")]
            ended += [daemon.run("merge", source="missing", destination="all", dry_run=True)]
            running = hold(daemon, "running")
            for job in (daemon.client.submit("scripted", destination="queued"), running):
                ended += [daemon.client.wait(daemon.client.cancel(job), PATIENCE_SECONDS)]
            wait_until(lambda: len(posts) >= len(ended))
    events = {each["data"]["id"]: each for each in map(event, posts)}
    types = [*["job.succeeded"] * 2, "job.failed", "dry_run.failed", *["job.cancelled"] * 2]
    assert [events[job.id]["type"] for job in ended] == types
    assert [events[job.id]["data"]["result"] for job in ended[:2]] == [ended[0].result, None]
    told = JobSummary.model_validate(events[ended[0].id]["data"])
    assert (told.labels, told.finished_at) == (ended[0].labels, ended[0].finished_at)
    assert len({post.headers["webhook-id"] for post in posts}) == len(posts) == len(ended)
    assert event(posts[0], NEXT_SECRET) == event(posts[0])
    with pytest.raises(WebhookVerificationError):
        event(posts[0], OTHER_SECRET)


@pytest.mark.slow
def test_a_notice_outlasts_refusals_a_kill_and_its_jobs_deletion(tmp_path):
    with (
        receiver(500, 307, None) as (url, posts),
        Daemon(tmp_path, "--webhook", url, env=SIGNING, module=MAIN) as daemon,
    ):
        job = daemon.run("scripted", destination="out")
        daemon.client.delete(job)
        wait_until(lambda: len(posts) == 3)
        assert metric(daemon, "shardmill_waiting_notices") == 1
        daemon.kill()
        wait_for_delivery(daemon.start())
    assert [event(post)["data"]["id"] for post in posts] == [job.id] * 4
    assert len({(post.path, post.headers["webhook-id"]) for post in posts}) == 1
    assert "(status 500)" in daemon.log
    for file in daemon.state.iterdir():
        assert b"hunter2" not in file.read_bytes() and SECRET.encode() not in file.read_bytes()


def test_daemons_that_share_a_queue_post_each_job_once(pooled_url, tmp_path):
    with receiver() as (url, posts):
        flags = ["--database-url", pooled_url, "--root", tmp_path, "--webhook", url]
        with (
            Daemon(tmp_path / "one", *flags, env=SIGNING, module=MAIN) as one,
            Daemon(tmp_path / "other", *flags, env=SIGNING, module=MAIN) as other,
        ):
            clients = enumerate([one.client, other.client] * 6)
            jobs = [client.submit("scripted", destination=f"out-{n}") for n, client in clients]
            for job in jobs:
                one.client.wait(job, PATIENCE_SECONDS)
            wait_for_delivery(one)
    assert sorted(event(post)["data"]["id"] for post in posts) == sorted(job.id for job in jobs)
