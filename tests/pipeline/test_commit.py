"""An output appears whole or not at all, and nothing else is touched."""

import asyncio
import errno
import os
import stat
from dataclasses import replace

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.storage.blob import BlobStore
from tests.pipeline.trees import NEIGHBOURS, NEW, OLD, OWNS, assert_holds, below
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, run, start, until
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
    run(replace(request, overwrite=True))
    assert_holds(store_url, kept | below("deep/out", NEW))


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
def test_a_failed_overwrite_keeps_a_local_output_and_never_mixes(place, source, script, failing):
    write_tree(place, OLD)
    script.order("fail", failing)
    request = Copy(source=source, destination=place, overwrite=True, script=script)
    with pytest.raises(ShardmillError, match="told to fail"):
        run(request, engine=InlineEngine(1))
    has_replaced_an_object = place.startswith("s3:") and failing != "a.bin"
    assert_holds(place, {"sub/gone.bin": b"old"} if has_replaced_an_object else OLD)


@in_loop
async def test_an_old_output_of_another_format_never_looks_whole(s3_url, source, script):
    write_tree(s3_url, {"a.bin": b"old", "its.own.marker": b"old"})
    script.order("hold", "sub/b.bin")
    options = {"overwrite": True, "clears_first": True, "script": script}
    job = start(Copy(source=source, destination=s3_url, **options), InlineEngine(1))
    await until(script.holding, job)
    assert b"old" not in read_tree(s3_url).values()
    script.release()
    await job
    assert_holds(s3_url, NEW)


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
    run(Copy(source=source, destination=f"{tmp_path}/link", overwrite=True))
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
