"""Several daemons on one real PostgreSQL."""

import signal
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
import sqlalchemy as sa

from shardmill import APIError
from shardmill.jobs.postgres import postgres_database
from tests.support.daemon import PATIENCE_SECONDS, Daemon, wait_until
from tests.support.postgres import PASSWORD
from tests.support.scripted import MAIN, assert_whole, entries, held, hold
from tests.support.services import free_port

_AUDIT = """
CREATE TABLE commits (id text, owner text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO commits VALUES (NEW.id, OLD.owner); RETURN NEW; END $$;
CREATE TRIGGER audit AFTER UPDATE ON jobs FOR EACH ROW
WHEN (NEW.result::text IS DISTINCT FROM OLD.result::text AND OLD.result IS NULL
      OR NEW.result->>'stamp' <> OLD.result->>'stamp') EXECUTE FUNCTION audit();
"""


@contextmanager
def daemons(count, folder, url, *flags):
    """They start together, and so race to create the tables."""
    with ExitStack() as stack:
        started = []
        for number in range(count):
            common = ["--database-url", url, "--root", folder / "data", *flags]
            daemon = Daemon(folder / f"daemon-{number}", *common, module=MAIN)
            (folder / "data").mkdir(exist_ok=True)
            stack.push(daemon)
            started.append(daemon.launch())
        yield [daemon.wait_until_listening() for daemon in started]


@contextmanager
def watching_stamps(folder):
    """Collect every stamp that ever shows in an output: a second commit would bring another."""
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.wait(0.1):
            for file in folder.glob("[!.]*/stamp"):
                with suppress(FileNotFoundError):
                    seen.add(file.read_text())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def test_200_jobs_are_each_committed_once_while_daemons_die_and_stall(postgres_server, tmp_path):
    url, data = postgres_server.new_database(), tmp_path / "data"
    with (
        daemons(3, tmp_path, url, "--max-running", 2, "--lease-seconds", 4) as started,
        watching_stamps(data) as stamps,
    ):
        killed, paused, survivor = started
        postgres_server.sql(url, _AUDIT)
        submitted = []

        def submit(count, through, **fields):
            for _ in range(count):
                # With `overwrite`, nothing but the leases stands against a second commit.
                fields |= {"destination": data / f"job-{len(submitted)}", "overwrite": True}
                client = through[len(submitted) % len(through)].client
                submitted.append(client.submit("scripted", **fields))
            return submitted[-count:]

        submit(80, started)
        gated = submit(6, started, gate=data / "gate")
        wait_until(lambda: all(held(survivor, job) for job in gated), "every slot to be held")
        killed.kill()
        paused.process.send_signal(signal.SIGSTOP)
        (data / "gate").touch()  # the paused daemon's workers go on, and finish their tasks
        submit(60, [survivor])
        attempts = [survivor.client.wait(job, PATIENCE_SECONDS).attempts for job in gated]
        assert sum(count > 1 for count in attempts) >= 4
        paused.process.send_signal(signal.SIGCONT)
        submit(54, [paused, survivor])
        ended = [paused.client.wait(job, PATIENCE_SECONDS) for job in submitted]
        wait_until(lambda: paused.log.count("the lease was lost") >= 2)

    assert [job.state for job in ended] == ["succeeded"] * 200
    for job in ended:
        assert_whole(job.request["destination"], job.result)
    assert stamps <= {job.result["stamp"] for job in ended}
    commits = [row.split("|") for row in postgres_server.sql(url, "SELECT * FROM commits")]
    assert sorted(job_id for job_id, _ in commits) == sorted(job.id for job in ended)
    assert len({owner for _, owner in commits}) == 3
    assert entries(data) == sorted(f"job-{number}" for number in range(200))
    assert not any("Traceback" in daemon.log for daemon in started)


def test_any_daemon_answers_for_a_job_guards_its_destination_and_cancels_it(
    postgres_server, tmp_path
):
    data = tmp_path / "data"
    with daemons(2, tmp_path, postgres_server.new_database()) as started:
        job = hold(started[0], data / "out", data / "gate")
        (other,) = (daemon for daemon in started if "started scripted" not in daemon.log)
        wait_until(lambda: held(other, job), "the other daemon to see the progress")
        with pytest.raises(APIError, match=job.id) as refusal:
            other.client.submit("scripted", destination=data / "out" / "inner")
        assert refusal.value.status == 409
        other.client.cancel(job)
        assert other.client.wait(job, PATIENCE_SECONDS).state == "cancelled"
    assert entries(data) == []


def test_daemons_share_a_queue_through_pgbouncer(pooled_url, tmp_path):
    with daemons(2, tmp_path, f"{pooled_url}?connect_timeout=10") as started:
        submitted = [
            started[number % 2].client.submit("scripted", destination=tmp_path / f"data/{number}")
            for number in range(20)
        ]
        for job in submitted:
            job = started[0].client.wait(job, PATIENCE_SECONDS)
            assert_whole(job.request["destination"], job.result)
    assert not any("ERROR" in daemon.log for daemon in started)


@pytest.mark.anyio
async def test_the_url_takes_libpqs_options(postgres_server):
    url = postgres_server.new_database()
    postgres_server.sql(url, "CREATE SCHEMA mill")
    options = (
        "connect_timeout=10&keepalives=1&keepalives_idle=30&tcp_user_timeout=9000&sslmode=prefer"
        "&gssencmode=disable&channel_binding=prefer&target_session_attrs=read-write"
        "&application_name=me@work&options=-c%20search_path%3Dmill"
    )
    hosts = f"@127.0.0.1:{free_port()},127.0.0.1"  # the first is down
    async with postgres_database(f"{url.replace('@127.0.0.1', hosts)}?{options}") as database:
        assert await database.fetch(sa.text("SHOW application_name")) == [
            {"application_name": "me@work"}
        ]
    assert postgres_server.sql(url, "SELECT count(*) FROM mill.jobs") == ["0"]


def test_a_database_crash_loses_no_job(postgres_server, tmp_path):
    data = tmp_path / "data"
    with daemons(1, tmp_path, postgres_server.new_database(), "--max-running", 1) as (daemon,):
        jobs = [hold(daemon, data / "running", data / "gate")]
        jobs += [daemon.client.submit("scripted", destination=data / "queued")]
        postgres_server.stop()
        try:
            (data / "gate").touch()
            refusal = daemon.http.get("/v1/jobs")
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
            assert daemon.http.get("/readyz").status_code == 503
            assert daemon.http.get("/healthz").status_code == 200
            assert "shardmill_database_up 0" in daemon.http.get("/metrics").text
            wait_until(lambda: "is unavailable" in daemon.log)
            assert not (data / "running").exists()  # no commit without a confirmed lease
        finally:
            postgres_server.start()
        for job in jobs:
            job = daemon.client.wait(job, PATIENCE_SECONDS)
            assert_whole(job.request["destination"], job.result)
        assert daemon.http.get("/readyz").status_code == 200
    assert PASSWORD not in daemon.log + refusal.text
    assert "Traceback" not in daemon.log
