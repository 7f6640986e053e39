"""One suite for the job store, on SQLite (also without WAL and locks), PostgreSQL and PgBouncer."""

import asyncio
import random
import uuid

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from shardmill import Job
from shardmill.api.problems import answer
from shardmill.jobs.finding import JobFilter
from shardmill.jobs.job_view import document, new_record
from shardmill.jobs.leases import SUSPECT_CRASHES, Leases
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.postgres import postgres_database
from shardmill.jobs.refusals import BusyError, ConflictError, InvalidError, NoSuchJobError
from shardmill.jobs.sqlite import sqlite_database
from shardmill.jobs.state_folder import SqliteFile
from shardmill.jobs.store import JobStore
from shardmill.jobs.tables import job_terms, jobs, metadata
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage import locations

pytestmark = pytest.mark.anyio

MOST_QUEUED = 40


@pytest.fixture(params=["sqlite", "sqlite-on-nfs", "postgres", "pgbouncer"])
def connect(request, tmp_path):
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_server").new_database()
        return lambda: postgres_database(url)
    if request.param == "pgbouncer":
        url = request.getfixturevalue("pooled_url")
        return lambda: postgres_database(url)
    is_local = request.param == "sqlite"
    return lambda: sqlite_database(SqliteFile(f"{tmp_path}/a?b#c%d", is_local, is_local))


@pytest.fixture
async def database(connect):
    async with connect() as opened:
        yield opened


@pytest.fixture
def store(database):
    return JobStore(database, Outbox(database), MOST_QUEUED)


def leases(database, owner="a", seconds=600):
    return Leases(database, Outbox(database), owner, seconds, ["convert", "inspect"])


async def add(store, kind="convert", priority=0, output=None, key=None, labels=None, **fields):
    record = new_record(uuid.uuid4().hex, {"kind": kind, **fields}, priority)
    record["labels"] = labels or {}
    return (await store.add(record, output, key))[0]["id"]


async def test_migrations_build_the_declared_schema(database):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), metadata)

    async with database.reading() as connection:
        assert await connection.run_sync(differences) == []


async def test_a_newer_schema_is_refused(connect):
    async with connect() as database, database.writing() as connection:
        await connection.exec_driver_sql("UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(ShardmillError, match="schema version 99"):
        await connect().__aenter__()


async def test_any_text_outlasts_a_reopening(connect):
    text = "'; DROP TABLE jobs; -- \0 \udcff 日本語 %s :name"
    async with connect() as database:
        job_id = await add(JobStore(database, Outbox(database), 1), source=text, output="/" + text)
    async with connect() as database:
        store = JobStore(database, Outbox(database), 1)
        assert (await store.get(job_id))["request"]["source"] == text


async def test_a_name_that_is_no_text_is_shown_as_strict_json(store):
    record = await store.get(await add(store, source="/caf\udce9"))
    assert Job.model_validate_json(answer(document(record)).body).request["source"] == r"/caf\udce9"


async def test_claims_go_by_priority_then_age_and_skip_unknown_kinds(database, store):
    low, first, high, second = [await add(store, priority=each) for each in (-1, 0, 5, 0)]
    await add(store, kind="from-a-newer-daemon", priority=9)
    claims = [await leases(database).claim() for _ in range(5)]
    assert [claim and claim["id"] for claim in claims] == [high, first, second, low, None]


async def test_racing_claims_never_share_a_job(database, store):
    added = [await add(store) for _ in range(20)]
    claims = await asyncio.gather(*(leases(database, str(n)).claim() for n in range(30)))
    assert sorted(claim["id"] for claim in claims if claim) == sorted(added)


async def test_an_owner_whose_lease_was_taken_can_write_nothing(database, store):
    job_id = await add(store)
    stalled, other = leases(database, "a", seconds=-1), leases(database, "b")
    old = await stalled.claim()
    assert await stalled.requeue_expired(still_running=[job_id]) == []
    assert await other.requeue_expired([]) == [job_id]
    assert await stalled.renew(old) is None
    new = await other.claim()
    assert await stalled.renew(old, result={"by": "a"}) is None
    assert not await stalled.finish(old, state="failed")
    assert not await stalled.release(old)
    assert await stalled.requeue_expired([]) == []
    assert await other.finish(new, state="succeeded", result={"by": "b"})
    record = await store.get(job_id)
    assert (record["result"], record["attempts"], record["crashes"]) == ({"by": "b"}, 2, 1)


async def test_a_suspect_is_passed_over_on_request(database, store):
    suspect, daemon = await add(store), leases(database)
    for _ in range(SUSPECT_CRASHES):
        await daemon.claim()
        assert await daemon.requeue_predecessors() == [suspect]
    assert await daemon.claim(suspects=False) is None
    assert (await daemon.claim())["id"] == suspect


async def test_racing_submissions_with_one_key_make_one_job(store):
    made = await asyncio.gather(*(add(store, key="k", output="/o", source="s") for _ in range(8)))
    assert len(set(made)) == 1
    with pytest.raises(InvalidError, match=made[0]):
        await add(store, key="k", source="other")


async def test_racing_submissions_for_one_destination_admit_one(store):
    racing = (add(store, output="/out") for _ in range(8))
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == [*["ConflictError"] * 7, "str"]


async def test_destinations_conflict_by_whole_names_and_only_while_active(store):
    holder = await add(store, output="/runs/a_b")
    for overlapping in ("/runs", "/runs/a_b/", "/runs/a_b/inner", "/"):
        with pytest.raises(ConflictError, match=holder):
            await add(store, output=overlapping)
    for apart in ("/runs/a", "/runs/a_bc", "/runs/aXb", "/runs/A_B", "/runs/%", "s3://runs/a_b"):
        await add(store, output=apart)
    await store.request_cancel(holder)
    successor = await add(store, output="/runs/a_b")
    with pytest.raises(ConflictError, match=successor):
        await store.retry(holder, "/runs/a_b")


async def test_the_queue_is_bounded_but_a_replay_still_answers(database, store):
    first = await add(store, key="k")
    for _ in range(MOST_QUEUED - 1):
        await add(store)
    with pytest.raises(BusyError):
        await add(store)
    assert await add(store, key="k") == first
    await leases(database).claim()
    await add(store)


async def test_pages_neither_skip_nor_repeat_while_jobs_come_and_go(store):
    added = [await add(store, kind=("convert", "inspect")[n % 2]) for n in range(14)]
    seen, before = [], None
    wanted = JobFilter(frozenset(["queued", "running"]), frozenset(["inspect"]))
    while page := await store.page(wanted, before, 3):
        seen += [record["id"] for record in page]
        before = page[-1]["seq"]
        await add(store, kind="inspect")
        await store.request_cancel(seen[-1])
        await store.delete(seen[-1])
    assert seen == added[1::2][::-1]


async def test_cancelling_a_job_that_has_run_leaves_it_for_a_daemon_to_clean_up(database, store):
    daemon, job_id = leases(database), await add(store)
    await add(store, priority=-1)
    await daemon.release(await daemon.claim())
    assert await daemon.claim(only_to_clean_up=True) is None
    assert (await store.request_cancel(job_id))["state"] == "queued"
    assert (await daemon.claim(only_to_clean_up=True))["id"] == job_id


async def test_retry_forgets_the_failure(database, store):
    daemon, job_id = leases(database), await add(store)
    claim = await daemon.claim()
    with pytest.raises(ConflictError, match="running"):
        await store.retry(job_id, None)
    await daemon.finish(claim, state="failed", error={"detail": "x"}, result={"findings": 1})
    record = await store.retry(job_id, None)
    assert record["state"] == "queued"
    assert record["error"] is record["result"] is record["finished_at"] is None


async def test_only_old_finished_jobs_expire(database, store):
    active, recent = await add(store), await add(store)
    await store.request_cancel(recent)
    ended = {"state": "failed", "finished_at": 1.0}
    old = [new_record(f"old-{n}", {"kind": "convert"}, 0) | ended for n in range(1100)]
    async with database.exclusive() as connection:
        await connection.execute(sa.insert(jobs), old)
    assert await store.expire(3600) == len(old)
    assert await store.counts() == {"queued": 1, "cancelled": 1}
    with pytest.raises(NoSuchJobError):
        await store.delete("old-0")
    with pytest.raises(ConflictError, match="cancel it"):
        await store.delete(active)


async def test_filters_agree_with_a_plain_reading_of_the_jobs(database, store):
    chance, made = random.Random(0), {}
    places = ["/a", "/a/b", "/a/b/c", "/a/bc", "/A", "s3://a", "s3://a/b", "/a/" + "日" * 4000]
    for _ in range(30):
        sources = chance.sample(places, chance.randint(1, 2))
        labels = {name: chance.choice(["", "1", "1=2"]) for name in chance.sample("xyz", 2)}
        source = sources if len(sources) > 1 else sources[0]
        made[await add(store, source=source, labels=labels)] = sources, labels
    for source in [None, "/", *places]:
        for wanted in ([], ["x"], ["x="], ["x=1"], ["y=1=2"], ["x=1", "z"]):
            expected = [
                job_id
                for job_id, (sources, labels) in reversed(made.items())
                if (source is None or any(locations.is_within(each, source) for each in sources))
                and {*wanted} <= {*labels, *(f"{name}={value}" for name, value in labels.items())}
            ]
            query, found, before = JobFilter(labels=frozenset(wanted), source=source), [], None
            while page := await store.page(query, before, 16):
                found, before = found + [record["id"] for record in page], page[-1]["seq"]
            assert found == expected, query
    for job_id in made:
        await store.request_cancel(job_id)
        await store.delete(job_id)
    assert await database.fetch(sa.select(job_terms)) == []


async def test_a_parent_lists_its_children_and_keeps_its_state_under_its_lease(database, store):
    parent, child = await add(store), new_record(uuid.uuid4().hex, {"kind": "convert"}, 0)
    await store.add(child | {"parent": parent}, None, None)
    assert [job["id"] for job in await store.page(JobFilter(parent=parent), None, 9)] == [
        child["id"]
    ]
    daemon = leases(database)
    steps = [{"step": 1, "state": "waiting", "source": "/run/1", "job": None, "detail": None}]
    await daemon.release(await daemon.claim(), watch_state={"next": 2}, watch_steps=steps)
    claim = await daemon.claim()
    assert (claim["watch_state"], claim["watch_steps"]) == ({"next": 2}, steps)


async def test_racing_daemons_take_each_notice_once_until_it_is_due_again(database):
    outbox = Outbox(database, ["one", "other"])
    store = JobStore(database, outbox, MOST_QUEUED)
    ended = [await add(store) for _ in range(5)]
    for job_id in ended * 2:
        await store.request_cancel(job_id)
    await store.delete(ended[0])
    taken = await asyncio.gather(*(outbox.take("one", 600) for _ in range(9)))
    assert sorted(notice["job_id"] for notice in taken if notice) == sorted(ended)
    await outbox.hasten()
    await outbox.remove(await outbox.take("one", 600))
    assert (await outbox.expire(600), await outbox.count(), await outbox.expire(-1)) == (0, 9, 9)
