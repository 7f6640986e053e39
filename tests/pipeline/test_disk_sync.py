"""A large job syncs its disk instead of each file, and still relies on nothing that is unsynced."""

import errno
import os
from dataclasses import replace

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import StorageError
from shardmill_workers.storage import disks
from tests.pipeline.trees import NEW, OLD, assert_holds, below
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, run, start, until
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
    monkeypatch.setattr(disks, "_syncfs", lambda _: seen.append(sorted(read_tree(top))))
    script.order("hold", "sub/b.bin")
    job = start(replace(large, script=script), InlineEngine(1))
    await until(lambda: any(top.rglob("journal/*.json")), job)
    assert any(name.endswith("/a.bin") for name in seen[0])
    assert not any("/journal/" in name for name in seen[0])
    script.release()
    await job
    assert any(name.endswith("/files/sub/b.bin") for name in seen[-1])
    assert not synced_files()
    assert_holds(str(top), below("out", NEW))


@in_loop
async def test_a_write_error_that_is_told_only_once_fails_the_commit(
    tmp_path, large, script, monkeypatch
):
    errors = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def syncfs(_descriptor):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(disks, "_syncfs", syncfs)
    write_tree(large.destination, OLD)
    script.order("hold", "sub/b.bin")
    job = start(replace(large, script=script, overwrite=True), InlineEngine(1))
    await until(lambda: not errors, job)
    script.release()
    with pytest.raises(StorageError, match="Input/output error"):
        await job
    assert_holds(f"{tmp_path}/x", below("out", OLD))


@pytest.mark.parametrize("reason", ["busy", "network mount", "several machines"])
def test_files_are_synced_one_by_one_where_the_disk_will_not_do(
    large, synced_files, monkeypatch, reason
):
    engine = InlineEngine(1)
    if reason == "busy":
        monkeypatch.setattr(disks, "_unwritten_bytes", lambda: 1 << 30)
    elif reason == "network mount":
        monkeypatch.setattr(disks, "is_disk", lambda _: False)
    else:
        engine.spans_machines = True
    run(large, None, engine)
    assert len(synced_files()) == 2


def test_the_real_call_works(tmp_path, large):
    run(large)
    assert_holds(f"{tmp_path}/x", below("out", NEW))
