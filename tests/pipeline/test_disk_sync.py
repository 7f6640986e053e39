"""A large job syncs its disk instead of each file, and still relies on nothing that is unsynced."""

import errno
import os
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import commit
from shardmill_workers.pipeline.journal import FinishedTask, Journal
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.storage import disks
from tests.pipeline.trees import NEW, OLD, assert_holds, below
from tests.support.files import write_tree
from tests.support.jobs import in_loop, run, start, stop, until
from tests.support.toy import Copy


@pytest.fixture
def large(tmp_path, source, monkeypatch):
    monkeypatch.setattr(disks, "_unwritten_bytes", lambda: 0)
    if disks.Disk.if_quiet(str(tmp_path), 0) is None:
        pytest.skip("this kernel or file system is synced file by file")
    return Copy(source=source, destination=f"{tmp_path}/x/out", expected_bytes=1 << 28)


@pytest.fixture
def synced_files(monkeypatch):
    names = []
    monkeypatch.setattr(os, "fsync", lambda d: names.append(os.readlink(f"/proc/self/fd/{d}")))
    return lambda: [name for name in names if name.endswith(".bin")]


@in_loop
async def test_the_disk_is_synced_before_the_journal_and_the_commit(
    tmp_path, large, script, synced_files, monkeypatch
):
    seen, top = [], tmp_path / "x"

    def syncfs(_descriptor):
        seen.append([f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names])

    monkeypatch.setattr(disks, "_syncfs", syncfs)
    script.order("hold", "sub/b.bin")
    job = start(replace(large, script=script), InlineEngine(1))
    await until(lambda: any(top.rglob("journal/*.json")), job)
    _on_opening, before_journal, *_ = seen
    assert any(name.endswith("/a.bin") for name in before_journal)
    assert not any("/journal/" in name for name in before_journal)
    script.release()
    await job
    assert any(name.endswith("/files/sub/b.bin") for name in seen[-1])
    assert not synced_files()
    assert_holds(str(top), below("out", NEW))


def fail_once(monkeypatch, after):
    """Return what is still to happen, call by call."""
    outcomes = [OSError(errno.EIO, os.strerror(errno.EIO)), *[None] * after]

    def syncfs(_descriptor):
        if outcomes and (error := outcomes.pop()):
            raise error

    monkeypatch.setattr(disks, "_syncfs", syncfs)
    return outcomes


@in_loop
async def test_a_write_error_that_is_told_only_once_fails_the_job(
    tmp_path, large, script, monkeypatch
):
    outcomes = fail_once(monkeypatch, after=1)
    write_tree(large.destination, OLD)
    script.order("hold", "a.index")
    job = start(replace(large, script=script, overwrite=True), InlineEngine(1))
    await until(lambda: not outcomes, job)
    script.release()
    with pytest.raises(StorageError, match="Input/output error"):
        await job
    assert_holds(f"{tmp_path}/x", below("out", OLD))


@in_loop
async def test_a_stop_during_a_slow_sync_leaves_the_work_without_a_warning(
    tmp_path, large, script, monkeypatch
):
    may_end = threading.Event()
    monkeypatch.setattr(disks, "_syncfs", lambda _: not script.started() or may_end.wait(120))
    monkeypatch.setattr(commit, "_LAST_SAVE_SECONDS", 0.1)
    script.order("hold", "sub/b.bin")
    job = start(replace(large, script=script), InlineEngine(1), control := JobControl())
    try:
        await until(script.holding, job)
        await stop(job, control)
    finally:
        may_end.set()
    assert control.warnings == []
    assert any(tmp_path.rglob("files/a.bin"))


@pytest.mark.parametrize("reason", ["busy", "old error", "network mount", "several machines"])
def test_files_are_synced_one_by_one_where_the_disk_will_not_do(
    large, synced_files, monkeypatch, reason
):
    engine = InlineEngine(1)
    if reason == "busy":
        monkeypatch.setattr(disks, "_unwritten_bytes", lambda: 1 << 30)
    elif reason == "old error":
        fail_once(monkeypatch, after=0)
    elif reason == "network mount":
        monkeypatch.setattr(disks, "is_disk", lambda _: False)
    else:
        engine.spans_machines = True
    run(large, None, engine)
    assert len(synced_files()) == 2


@in_loop
async def test_a_failed_sync_is_raised_by_the_next_task_that_ends(tmp_path):
    async def failing():
        raise StorageError("the disk failed")

    journal = Journal(str(tmp_path), None, failing)
    journal.add(entry := FinishedTask("copy", "", "a", None, {}, {}))
    with suppress(StorageError):
        await journal.save()
    with pytest.raises(StorageError, match="the disk failed"):
        journal.add(entry)
    await journal.stop()


def test_the_real_call_works(tmp_path, large):
    run(large)
    assert_holds(f"{tmp_path}/x", below("out", NEW))
