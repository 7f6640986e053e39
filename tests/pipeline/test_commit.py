"""An output appears whole or not at all, and nothing else is touched."""

import asyncio
import errno
import os
import stat
import time
from dataclasses import replace

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline import renames
from shardmill_workers.pipeline.local_committer import LocalCommitter
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.storage.blob import BlobStore
from tests.pipeline.trees import MINE, NEIGHBOURS, NEW, OLD, OWNS, assert_holds, below
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, run, start, stop, until
from tests.support.toy import Copy


@pytest.mark.parametrize("owns", [None, OWNS])
def test_an_output_is_made_refused_and_replaced(store_url, source, owns):
    request = Copy(source=source, destination=f"{store_url}/deep/out", owns=owns)
    kept = below("deep/out" if owns else "deep/out2", NEIGHBOURS)
    write_tree(store_url, kept)
    run(request)
    assert_holds(store_url, kept | below("deep/out", NEW))
    write_tree(request.destination, OLD)
    with pytest.raises(ShardmillError, match=f"{store_url}/deep/out.*pass --overwrite"):
        run(request)
    assert_holds(store_url, kept | below("deep/out", NEW | OLD))
    kept |= below("deep/out", MINE)
    write_tree(store_url, kept)
    run(replace(request, overwrite=True, replaces=tuple(OLD)))
    assert_holds(store_url, kept | below("deep/out", NEW))


def test_a_job_replaces_no_output_that_is_newer_than_itself(any_store, source):
    write_tree(any_store, OLD)
    request = Copy(source=source, destination=any_store, overwrite=True, replaces=tuple(OLD))
    with pytest.raises(ShardmillError, match="was written after this job was submitted"):
        run(request, JobControl(asked_at=time.time() - 3600))
    assert_holds(any_store, OLD)
    run(request, JobControl(asked_at=time.time()))
    assert_holds(any_store, NEW)


@pytest.mark.parametrize("hours", [-2, 2])
def test_a_job_that_has_waited_replaces_an_older_or_misdated_output(tmp_path, source, hours):
    write_tree(out := tmp_path / "out", OLD)
    os.utime(out / "a.index", (0, time.time() + 3600 * hours))
    request = Copy(source=source, destination=str(out), overwrite=True, replaces=tuple(OLD))
    run(request, JobControl(asked_at=time.time() - 3600))
    assert_holds(str(out), NEW)


def test_a_dry_run_refuses_and_tells_as_the_job_would_and_changes_nothing(place, source, script):
    write_tree(place, OLD | MINE)
    request = Copy(source=source, destination=place, dry_run=True, script=script)
    with pytest.raises(ShardmillError, match="pass --overwrite"):
        run(request)
    result = run(replace(request, overwrite=True, replaces=(*OLD, "long.gone")))
    assert result["removes"] == sorted(below(place, OLD))
    assert sorted(result["writes"]) == sorted(below(place, NEW))
    assert script.started() == []
    assert_holds(place, OLD | MINE)


def test_what_arrives_as_the_folders_are_exchanged_is_kept(tmp_path, source, monkeypatch):
    def exchange(*folders, real=renames.exchange):
        write_tree(tmp_path / "out", MINE)
        return real(*folders)

    write_tree(tmp_path / "out", OLD)
    monkeypatch.setattr(renames, "exchange", exchange)
    run(Copy(source=source, destination=f"{tmp_path}/out", overwrite=True, replaces=tuple(OLD)))
    assert_holds(f"{tmp_path}/out", NEW | MINE)


@pytest.mark.parametrize("mine", [{"sub": b"a file"}, {"a.bin/notes": b"in a folder"}])
def test_a_name_that_is_taken_by_another_kind_of_entry_is_refused(tmp_path, source, mine):
    write_tree(tmp_path / "out", mine)
    with pytest.raises(StorageError, match="is in the way"):
        run(Copy(source=source, destination=f"{tmp_path}/out", overwrite=True))
    assert_holds(f"{tmp_path}/out", mine)


@in_loop
async def test_a_cancel_spares_what_another_writer_put_there(place, source, script):
    script.order("hold", "sub/b.bin")
    job = start(Copy(source=source, destination=f"{place}/out", script=script), InlineEngine(1))
    await until(script.holding, job)
    write_tree(f"{place}/out", MINE)
    await stop(job)
    assert_holds(place, below("out", MINE))


@pytest.mark.parametrize("before", ["", "step3"])
@in_loop
async def test_a_pointer_that_changes_meanwhile_is_left_alone(place, source, script, before):
    write_tree(place, {"latest": before.encode()} if before else {})
    script.order("hold", "sub/b.bin")
    options = {"pointers": ((f"{place}/latest", "out", before),), "script": script}
    control = JobControl()
    job = start(
        Copy(source=source, destination=f"{place}/out", **options), InlineEngine(1), control
    )
    await until(script.holding, job)
    write_tree(place, {"latest": b"step9"})
    script.release()
    await job
    assert_holds(place, below("out", NEW) | {"latest": b"step9"})
    assert "left alone" in control.warnings[0]


def test_a_bucket_or_an_empty_folder_can_be_the_destination(store_url, source):
    run(Copy(source=source, destination=store_url))
    assert_holds(store_url, NEW)


@pytest.mark.parametrize("slow", [".beat", "/journal/"])
@in_loop
async def test_a_record_on_its_way_does_not_arrive_after_the_job(
    s3_url, source, script, monkeypatch, slow
):
    put, on_the_way, may_arrive = BlobStore.put, [], asyncio.Event()

    async def arrive_late(*arguments):
        await may_arrive.wait()
        await asyncio.sleep(0.5)
        await put(*arguments)

    async def put_beyond_recall(store, location, *rest):
        if slow not in location:
            return await put(store, location, *rest)
        on_the_way.append(asyncio.ensure_future(arrive_late(store, location, *rest)))
        return await asyncio.shield(on_the_way[-1])

    monkeypatch.setattr(BlobStore, "put", put_beyond_recall)
    script.order("hold", "sub/b.bin")
    job = start(Copy(source=source, destination=s3_url, script=script), InlineEngine(1))
    await until(lambda: on_the_way and script.holding(), job)
    script.release()
    may_arrive.set()
    await job
    await asyncio.gather(*on_the_way)
    assert await asyncio.to_thread(read_tree, s3_url) == NEW


@in_loop
async def test_a_commit_does_not_outlive_a_job_that_is_stopped_twice(source, tmp_path, monkeypatch):
    commits = []

    async def hang(*_):
        commits.append(asyncio.current_task())
        await asyncio.Event().wait()

    monkeypatch.setattr(LocalCommitter, "commit", hang)
    request, control = Copy(source=source, destination=f"{tmp_path}/out"), JobControl()
    await until(lambda: commits, job := start(request, InlineEngine(1), control))
    control.keep_partial = True
    job.cancel()
    await asyncio.sleep(0.05)
    await stop(job)
    assert commits[0].cancelled()


@pytest.mark.parametrize("owns", [None, OWNS])
def test_a_failure_leaves_nothing(store_url, source, script, owns):
    script.order("fail", "sub/b.bin")
    with pytest.raises(ShardmillError, match="told to fail"):
        run(Copy(source=source, destination=f"{store_url}/x/out", owns=owns, script=script))
    assert_holds(store_url, {})


@in_loop
async def test_markers_and_pointers_appear_last(store_url, source, script):
    script.order("hold", "sub/b.bin")
    pointers = ((f"{store_url}/latest", "out"),)
    request = Copy(source=source, destination=f"{store_url}/out", pointers=pointers, script=script)
    job = start(request, InlineEngine(1))
    await until(script.holding, job)
    assert not {"out/a.index", "latest"} & set(read_tree(store_url))
    script.release()
    await job
    assert_holds(store_url, below("out", NEW) | {"latest": b"out"})


@pytest.mark.parametrize("failing", ["a.bin", "sub/b.bin"])
def test_a_failed_overwrite_keeps_the_old_output(place, source, script, failing):
    write_tree(place, OLD)
    script.order("fail", failing)
    request = Copy(source=source, destination=place, overwrite=True, script=script)
    with pytest.raises(ShardmillError, match="told to fail"):
        run(request, engine=InlineEngine(1))
    assert_holds(place, OLD)


def test_a_file_is_no_destination(place, source):
    write_tree(place, {"out": b"a file"})
    with pytest.raises(StorageError, match="is a file, not a folder"):
        run(Copy(source=source, destination=f"{place}/out"))
    assert_holds(place, {"out": b"a file"})


@in_loop
async def test_a_file_that_is_removed_in_mid_job_stops_the_commit(tmp_path, source, script):
    script.order("hold", "sub/b.bin")
    request = Copy(source=source, destination=f"{tmp_path}/x/out", script=script)
    job = start(request, InlineEngine(1))
    await until(script.holding, job)
    next((tmp_path / "x").rglob("a.bin")).unlink()
    script.release()
    with pytest.raises(StorageError, match=r"a\.bin was removed or cut short"):
        await job
    assert not (tmp_path / "x").exists()


def test_free_disk_is_checked_before_any_task(tmp_path, source, script):
    request = Copy(source=source, destination=f"{tmp_path}/x/out", script=script)
    with pytest.raises(StorageError, match=r"too full for .*/x/out: it needs 1000000\.0 TB"):
        run(replace(request, expected_bytes=10**18))
    assert script.started() == []
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(("code", "words"), [(errno.ENOSPC, "full"), (errno.EDQUOT, "quota")])
def test_a_disk_that_fills_up_is_named(tmp_path, source, monkeypatch, code, words):
    def fsync(descriptor):  # where NFS reports it
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("b.bin"):
            raise OSError(code, os.strerror(code))

    write_tree(tmp_path / "x/out", OLD)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StorageError, match=rf"b\.bin: the disk .*{words}.*free some space"):
        run(Copy(source=source, destination=f"{tmp_path}/x/out", overwrite=True))
    assert_holds(f"{tmp_path}/x", below("out", OLD))


def test_all_is_synced_before_it_appears(tmp_path, source, monkeypatch):
    synced_before, synced_after = set(), set()
    out = tmp_path / "x/out"

    def fsync(descriptor):
        (synced_after if out.exists() else synced_before).add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    run(Copy(source=source, destination=str(out)))
    assert {path.stat().st_ino for path in [tmp_path, out, *out.rglob("*")]} <= synced_before
    assert out.parent.stat().st_ino in synced_after


@pytest.mark.parametrize("shared", ["team", "team/out"])
def test_outputs_follow_umask_and_setgid(tmp_path, source, shared):
    group = 4242 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    (tmp_path / shared).mkdir(parents=True)
    os.chown(tmp_path / shared, -1, group)
    (tmp_path / shared).chmod(0o2770)
    before = os.umask(0o007)
    try:
        run(Copy(source=source, destination=f"{tmp_path}/team/out"))
    finally:
        os.umask(before)
    for path in (tmp_path / "team").rglob("*"):
        mode = 0o2770 if path.is_dir() else 0o660
        assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (mode, group), path


def test_a_link_or_the_working_folder_stays_what_it_is(tmp_path, source, monkeypatch):
    write_tree(tmp_path / "real", OLD)
    (tmp_path / "link").symlink_to("real")
    run(Copy(source=source, destination=f"{tmp_path}/link", overwrite=True, replaces=tuple(OLD)))
    assert (tmp_path / "link").is_symlink()
    monkeypatch.chdir(tmp_path / "real")
    run(Copy(source=source, destination=".", overwrite=True))
    assert sorted(os.listdir()) == ["a.bin", "a.index", "sub"]
    assert_holds(f"{tmp_path}/real", NEW)


def test_replacing_an_output_never_follows_its_links(tmp_path, source):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to(source)
    run(Copy(source=source, destination=f"{tmp_path}/out", overwrite=True))
    assert read_tree(source) == read_tree(tmp_path / "out") == NEW


def test_a_root_as_destination_is_written_from_inside(place, source):
    result = run(
        Copy(source=source, destination=f"{place}/root", pointers=((f"{place}/latest", "root"),)),
        JobControl(roots=(source, f"{place}/root")),
    )
    assert_holds(place, below("root", NEW))
    assert "must be given the text 'root'" in result["warnings"][0]
