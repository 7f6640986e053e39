"""A job that is run again skips only the tasks whose work is certainly there."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardmill_workers import storage
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError, UnsupportedError
from shardmill_workers.pipeline.plan import Task
from shardmill_workers.pipeline.runner import JobControl, discard_job
from tests.pipeline.trees import NEW, OLD, assert_holds, below
from tests.support import toy
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, run, start, stop, until
from tests.support.toy import Copy, Unplannable

ENGINE = InlineEngine(1)
FROZEN = Path(__file__).with_name("work-area-v1")


async def interrupted(source, place, script):
    """Return a request whose first two tasks, a.bin and a.index, have finished."""
    request = Copy(source=source, destination=f"{place}/out", script=script)
    script.order("hold", "sub/b.bin")
    job = start(request, ENGINE, control := JobControl("job"))
    await until(script.holding, job)
    await stop(job, control)
    script.release()
    return request


async def run_again(request):
    """Return the tasks that ran."""
    before = len(request.script.started())
    result = await start(request, ENGINE)
    assert result["copied"] == sorted(NEW)
    return request.script.started()[before:]


@in_loop
async def test_finished_tasks_are_skipped(store_url, source, script):
    assert await run_again(await interrupted(source, store_url, script)) == ["sub/b.bin"]
    assert_holds(store_url, below("out", NEW))


@in_loop
async def test_a_changed_source_starts_afresh_even_with_its_size_and_time(place, source, script):
    request = await interrupted(source, place, script)
    file = Path(source, "a.bin")
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the clock ticks in milliseconds
        file.write_bytes(NEW["a.bin"].upper())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(await run_again(request)) == len(NEW)
    assert_holds(place, below("out", NEW | {"a.bin": NEW["a.bin"].upper()}))


@in_loop
async def test_a_phase_that_is_now_cut_otherwise_runs_whole(place, source, script, monkeypatch):
    request = await interrupted(source, place, script)
    monkeypatch.setattr(toy, "Task", lambda name, size, payload: Task(name, size + 1, payload))
    assert len(await run_again(request)) == len(NEW)
    assert_holds(place, below("out", NEW))


@pytest.mark.parametrize("harm", ["removed", "cut"])
@in_loop
async def test_a_task_whose_file_is_harmed_runs_again(place, source, script, harm):
    request = await interrupted(source, place, script)
    (name,) = [name for name in read_tree(place) if name.endswith("a.bin")]
    if harm == "cut":
        write_tree(place, {name: b"new"})
    else:
        await storage.delete([f"{place}/{name}"])
    assert await run_again(request) == ["a.bin", "sub/b.bin"]
    assert_holds(place, below("out", NEW))


@pytest.mark.parametrize("text", [b"", b"\0" * 99, b'{"version": 1, "ta', b'{"version": 1}'])
@pytest.mark.parametrize("kind", ["/journal/", "state.json"])
@in_loop
async def test_unreadable_records_only_cost_time(tmp_path, source, script, kind, text):
    place = f"{tmp_path}/place"
    request = await interrupted(source, place, script)
    write_tree(place, {name: text for name in read_tree(place) if kind in name})
    assert len(await run_again(request)) == len(NEW)
    assert_holds(place, below("out", NEW))


@in_loop
async def test_an_output_that_somebody_has_put_there_since_is_kept(place, source, script):
    request = await interrupted(source, place, script)
    write_tree(request.destination, OLD)
    with pytest.raises(ShardmillError, match="pass --overwrite"):
        await start(request, ENGINE)
    assert_holds(place, below("out", OLD))


@in_loop
async def test_an_interrupted_job_that_ends_otherwise_leaves_nothing(place, source, script):
    request = await interrupted(source, place, script)
    await discard_job(request, ENGINE, JobControl("another"))
    assert read_tree(place) != {}
    unplannable = replace(request, source="s3://no-such-bucket")
    with pytest.raises(ShardmillError, match="no-such-bucket"):
        await start(unplannable, ENGINE, JobControl("job", attempt=2))
    assert_holds(place, {})


@in_loop
async def test_a_job_that_cannot_be_planned_names_the_work_that_is_left(place, source, script):
    request, control = await interrupted(source, place, script), JobControl()
    with pytest.raises(ShardmillError, match="cannot be planned"):
        await start(Unplannable(**vars(request)), ENGINE, control)
    assert ".shardmill-work holds the unfinished work" in control.warnings[0]
    assert await run_again(request) == ["sub/b.bin"]


@in_loop
async def test_cleaning_up_removes_only_what_jobs_wrote(place, source):
    theirs = {".shardmill/state.json": b"theirs", ".shardmill-work/notes.txt": b"theirs too"}
    write_tree(place, theirs)
    await discard_job(Copy(source=source, destination=f"{place}/out"), ENGINE, JobControl("job"))
    assert_holds(place, theirs)


@pytest.fixture
def frozen(tmp_path, source, script, monkeypatch):
    monkeypatch.setattr(toy, "fingerprint", lambda *_: "frozen")
    shutil.copytree(FROZEN, tmp_path / "place/.out.shardmill-work")
    return Copy(source=source, destination=f"{tmp_path}/place/out", script=script)


def test_a_work_area_of_version_1_is_resumed(frozen, tmp_path):
    run(frozen)
    assert frozen.script.started() == ["sub/b.bin"]
    assert_holds(f"{tmp_path}/place", below("out", NEW))


def test_one_of_a_later_version_is_left_alone(frozen, tmp_path):
    write_tree(tmp_path / "place/.out.shardmill-work", {"state.json": b'{"version": 99}'})
    before = read_tree(tmp_path / "place")
    with pytest.raises(UnsupportedError, match="written by a newer shardmill"):
        run(frozen)
    assert read_tree(tmp_path / "place") == before
