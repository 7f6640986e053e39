"""Buckets that are mounted as folders, in a mount table as each driver's source makes it."""

import asyncio
import os
import re

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.storage import mounts
from tests.support.files import read_tree, write_tree
from tests.support.jobs import run
from tests.support.toy import Copy, Script

FILES = {"a.bin": b"data", "a.index": b"marker"}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (table := tmp_path / "mountinfo").write_text("1 0 0:0 / / rw shared:1 - ext4 /dev/vda rw\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)

    def add(folder, kind, root="/"):
        folder.mkdir(parents=True, exist_ok=True)
        device, point = folder.stat().st_dev, str(folder).replace(" ", r"\040")
        with table.open("a") as lines:
            print(
                f"2 1 {os.major(device)}:{os.minor(device)} {root} {point} rw - {kind} rw",
                file=lines,
            )
        mounts.is_bucket.cache_clear()
        return folder

    yield add
    mounts.is_bucket.cache_clear()


@pytest.mark.parametrize(
    ("kind", "root", "url"),
    [
        ("fuse mountpoint-s3", "/", "s3://BUCKET/runs/out"),
        ("fuse.s3fs s3fs", "/", "s3://BUCKET/runs/out"),
        ("fuse blobfuse2", "/team", "az://CONTAINER/team/runs/out"),
        ("fuse.gcsfuse models", "/", "gs://models/runs/out"),
        ("fuse.gcsfuse gcsfuse", "/", "gs://runs/out"),
    ],
)
def test_writing_is_refused_before_any_work_with_the_url(mount, tmp_path, kind, root, url):
    write_tree(tmp_path / "source", FILES)
    bucket, script = mount(tmp_path / "my bucket", kind, root), Script(tmp_path / "script")
    (tmp_path / "link").symlink_to(bucket)
    with pytest.raises(StorageError, match=f"is a bucket.* write to {re.escape(url)} instead"):
        run(
            Copy(
                source=f"{tmp_path}/source", destination=f"{tmp_path}/link/runs/out", script=script
            )
        )
    assert (script.started(), os.listdir(bucket)) == ([], [])


def test_a_bucket_is_read_and_other_mounts_are_written(mount, tmp_path):
    write_tree(bucket := mount(tmp_path / "mnt", "fuse mountpoint-s3"), FILES)
    disks = [
        mount(tmp_path / "mnt2", "fuse.juicefs JuiceFS:a"),
        mount(tmp_path / "nfs", "nfs s3fs"),
    ]
    disks.append(mount(mount(tmp_path / "covered", "fuse blobfuse2"), "tmpfs tmpfs"))
    for disk in disks:
        run(Copy(source=str(bucket), destination=f"{disk}/out"))
        assert read_tree(disk / "out") == FILES


def test_a_file_is_the_same_under_another_mounts_inode(mount, tmp_path):
    """Another node reads what this one listed, and a job resumes after a new mount."""
    write_tree(bucket := mount(tmp_path / "mnt", "fuse.gcsfuse models"), {"a": b"1", "twin": b"1"})
    path, listed = bucket / "a", asyncio.run(storage.stat(f"{bucket}/a"))
    os.utime(bucket / "twin", ns=(0, path.stat().st_mtime_ns))
    (bucket / "twin").replace(path)
    assert asyncio.run(storage.stat(str(path))) == listed
    assert asyncio.run(storage.read(listed)) == b"1"
    os.utime(path, (0, 0))
    with pytest.raises(StorageError, match="changed while the job ran"):
        asyncio.run(storage.read(listed))
