"""One job at a time writes a destination, and one that has lost it can do no harm."""

import asyncio
import json
from dataclasses import replace

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline import lease, written
from shardmill_workers.pipeline.lease import TakenError, TakenOverError
from shardmill_workers.pipeline.runner import JobControl, discard_job
from shardmill_workers.storage.blob import BlobStore
from tests.pipeline.trees import NEW, OLD, OWNS, assert_holds, below
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, start, stop, until
from tests.support.toy import Copy

ENGINE = InlineEngine(1)


async def held(request, script, control=None):
    script.order("hold", "a.bin")
    job = start(replace(request, script=script), ENGINE, control)
    await until(script.holding, job)
    return job


@pytest.mark.parametrize(
    ("rival", "owns"), [("x/out", None), ("x/out", OWNS), ("x/out/in", None), ("x", None)]
)
@in_loop
async def test_a_destination_in_use_is_refused(place, source, script, rival, owns):
    first = Copy(source=source, destination=f"{place}/x/out")
    job = await held(first, script, JobControl("first"))
    second = Copy(source=source, destination=f"{place}/{rival}", owns=owns, overwrite=True)
    with pytest.raises(TakenError, match=rf"{place}/{rival} is taken by another job \(first,"):
        await start(second, ENGINE)
    script.release()
    await job
    assert_holds(place, below("x/out", NEW))


@in_loop
async def test_jobs_that_own_other_names_share_a_folder(place, source, script, tmp_path):
    write_tree(tmp_path / "other", {"b.index": b"b"})
    job = await held(Copy(source=source, destination=place, owns=OWNS), script)
    await start(Copy(source=f"{tmp_path}/other", destination=place, owns=("b.*",)), ENGINE)
    script.release()
    await job
    assert_holds(place, NEW | {"b.index": b"b"})


@in_loop
async def test_of_jobs_that_start_together_one_wins(place, tmp_path):
    versions = [{"a.bin": bytes([n]), f"{n}.index": b""} for n in range(4)]
    for number, files in enumerate(versions):
        write_tree(tmp_path / str(number), files)
    jobs = [
        start(Copy(source=f"{tmp_path}/{number}", destination=f"{place}/out"), ENGINE)
        for number in range(len(versions))
    ]
    endings = await asyncio.gather(*jobs, return_exceptions=True)
    (winner,) = [n for n, ending in enumerate(endings) if not isinstance(ending, ShardmillError)]
    assert_holds(place, below("out", versions[winner]))


@in_loop
async def test_a_displaced_attempt_cannot_touch_its_successors_output(
    store_url, source, script, tmp_path, monkeypatch
):
    monkeypatch.setattr(written, "TRUST_SECONDS", 0)
    write_tree(tmp_path / "changed", OLD)
    request = Copy(source=source, destination=f"{store_url}/out", overwrite=True)
    stale = await held(request, script, JobControl("job"))
    changed = replace(request, source=f"{tmp_path}/changed")
    await start(changed, ENGINE, JobControl("job", attempt=2))
    script.release()
    with pytest.raises(TakenOverError):
        await stale
    assert_holds(store_url, below("out", OLD))


@pytest.mark.parametrize("late", ["/a.bin", "/state.json"])
@pytest.mark.parametrize("any_store", ["s3", "azure", "gcs"], indirect=True)
@in_loop
async def test_an_upload_that_arrives_late_replaces_nothing(
    any_store, source, script, tmp_path, monkeypatch, late
):
    put, on_the_way, may_arrive = BlobStore.put, asyncio.Event(), asyncio.Event()

    async def put_late(store, location, *rest):
        if location.endswith(late) and not on_the_way.is_set():
            on_the_way.set()
            await may_arrive.wait()
        await put(store, location, *rest)

    monkeypatch.setattr(BlobStore, "put", put_late)
    write_tree(tmp_path / "changed", OLD)
    stale = start(request := Copy(source=source, destination=any_store), ENGINE, JobControl("job"))
    await until(on_the_way.is_set, stale)
    script.order("hold", "sub/gone.bin")
    changed = replace(request, source=f"{tmp_path}/changed", script=script)
    job = start(changed, InlineEngine(1), control := JobControl("job", attempt=2))
    await until(script.holding, job)
    may_arrive.set()
    with pytest.raises(TakenOverError):
        await stale
    await stop(job, control)
    script.release()
    result = await start(changed, ENGINE, JobControl("job", attempt=3))
    assert result["stats"]["skipped_tasks"] == 2
    assert_holds(any_store, OLD)


@in_loop
async def test_an_earlier_attempt_cannot_displace_a_later_one(place, source, script):
    request = Copy(source=source, destination=place)
    job = await held(request, script, JobControl("job", attempt=2))
    with pytest.raises(TakenError):
        await start(request, ENGINE, JobControl("job"))
    await discard_job(request, ENGINE, JobControl("job"))
    script.release()
    await job
    assert_holds(place, NEW)


@pytest.mark.parametrize("answers", [0, 1, 2])
@in_loop
async def test_a_job_whose_lease_is_lost_does_not_commit(place, source, script, answers):
    left = iter([True] * answers)

    async def is_owner():
        return next(left, False)

    request = Copy(source=source, destination=f"{place}/out", script=script)
    with pytest.raises(TakenOverError):
        await start(request, ENGINE, JobControl("job", is_owner=is_owner))
    assert "out/a.index" not in read_tree(place)
    assert bool(script.started()) == (answers == 2)
    await discard_job(request, ENGINE, JobControl("job", attempt=2))
    assert_holds(place, {})


@pytest.fixture
def from_another_machine(monkeypatch):
    monkeypatch.setattr(lease, "_machine", lambda: None)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)


def lease_of_a_killed_job(folder):
    """As the first release wrote it."""
    holder = {"version": 1, "token": "0" * 32, "job": "killed", "attempt": 1, "folder": folder}
    holder |= {"owns": None, "host": "here", "machine": lease._machine(), "user": 0}
    return json.dumps(holder | {"pid": 1, "started": "before pid 1 did"}).encode()


@pytest.mark.parametrize("race", ["fresh", "after a kill", "nested", "between machines"])
@in_loop
async def test_of_racing_takers_one_holds_the_lease(request, any_store, source, script, race):
    folders = ["x", "x/y", "x/y/z", "x"] if race == "nested" else ["x"] * 4
    if race == "after a kill":
        killed = lease_of_a_killed_job(f"{any_store}/x")
        write_tree(any_store, {f"x/.shardmill-work/claim-{'0' * 32}.json": killed})
    if race == "between machines":
        request.getfixturevalue("from_another_machine")
    script.order("hold", "a.bin")
    copy = Copy(source=source, destination="", overwrite=True, script=script)
    jobs = [start(replace(copy, destination=f"{any_store}/{to}"), ENGINE) for to in folders]
    await until(lambda: sum(job.done() for job in jobs) >= 3 or len(script.started()) > 1)
    script.release()
    endings = await asyncio.gather(*jobs, return_exceptions=True)
    (won,) = [to for to, end in zip(folders, endings, strict=True) if type(end) is not TakenError]
    assert_holds(any_store, below(won, NEW))


@pytest.mark.usefixtures("from_another_machine")
@in_loop
async def test_a_live_job_on_another_machine_keeps_its_lease(place, source, script):
    request = Copy(source=source, destination=place)
    job = await held(request, script)
    with pytest.raises(TakenError):
        await start(request, ENGINE)
    await stop(job)


@pytest.mark.usefixtures("from_another_machine")
@in_loop
async def test_a_silent_one_is_waited_out(place, source, script, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(lease.Lease, "keep_alive", lambda _: asyncio.sleep(0))
    request = Copy(source=source, destination=place)
    silent = await held(request, script)
    await start(request, ENGINE)
    await stop(silent)
    assert_holds(place, NEW)
