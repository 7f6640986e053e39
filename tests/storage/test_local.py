"""What only a file system can get wrong."""

import asyncio
import os
import subprocess
import sys

import pytest

from shardmill_workers import storage
from shardmill_workers.corpus.listing import walk
from shardmill_workers.errors import StorageError, UsageError
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import storage_scope
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop


@in_loop
async def test_parts_of_one_file_are_written_in_any_order(tmp_path):
    await storage.reserve(f"{tmp_path}/file", 9)
    for offset, data in [(6, b"ghi"), (0, b"abc"), (3, b"def"), (0, b"abc")]:
        async with storage.write_at(f"{tmp_path}/file", offset) as writer:
            await writer.write(data)
    assert read_tree(tmp_path) == {"file": b"abcdefghi"}


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
@in_loop
async def test_a_part_never_makes_its_file_again_with_a_hole(tmp_path, harm):
    await storage.reserve(path := f"{tmp_path}/file", 9)
    harm(path)
    with pytest.raises(StorageError, match="while the job ran"):
        async with storage.write_at(path, 6) as writer:
            await writer.write(b"ghi")


@pytest.mark.parametrize(
    "url", ["az://runs/a?sv=1&sig=SECRET", "s3://runs/a?X-Amz-Signature=SECRET"]
)
def test_a_url_with_a_signature_is_refused_unsaid(url):
    with pytest.raises(UsageError, match="query") as raised:
        locations.normalize(url)
    assert "SECRET" not in str(raised.value)


@in_loop
async def test_a_replacement_with_the_same_size_and_time_is_noticed_but_no_chmod(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    before, file = path.stat(), await storage.stat(str(path))
    await asyncio.sleep(0.02)  # the clock ticks in milliseconds
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert await storage.read(file) == b"old"
    (tmp_path / "new").write_bytes(b"new")
    os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "new").replace(path)
    with pytest.raises(StorageError, match="changed while the job ran"):
        await storage.read(file)


def test_a_listing_survives_link_loops_broken_links_and_pipes(tmp_path):
    write_tree(tmp_path, {"a/file": b"."})
    (tmp_path / "a/up").symlink_to("..")
    (tmp_path / "a/broken").symlink_to("nothing")
    (tmp_path / "a/self").symlink_to("self")
    os.mkfifo(tmp_path / "a/pipe")
    assert read_tree(tmp_path) == {"a/file": b"."}
    listing = asyncio.run(storage.list_folder(f"{tmp_path}/a"))
    assert listing.broken == (f"{tmp_path}/a/broken", f"{tmp_path}/a/self")


def test_a_walk_knows_a_folder_by_its_own_name_and_not_by_a_link(tmp_path):
    write_tree(tmp_path, {"deep/step/file": b"."})
    for name in ("best", "latest"):
        (tmp_path / name).symlink_to("deep/step")
    assert read_tree(tmp_path) == {"deep/step/file": b"."}


@in_loop
async def test_a_link_does_not_lead_out_of_the_roots(tmp_path):
    write_tree(tmp_path, {"inside/own": b".", "outside/secret": b"."})
    (tmp_path / "inside/link").symlink_to("../outside")
    with storage_scope([f"{tmp_path}/inside"]):
        for touch in (storage.stat, lambda path: storage.write_file(path, b"")):
            with pytest.raises(StorageError, match="outside the daemon's roots"):
                await touch(f"{tmp_path}/inside/link/secret")
        with pytest.raises(StorageError, match="inside/link is, or links to, a place outside"):
            await walk(f"{tmp_path}/inside")


FINISH_AT_EXIT = """
import asyncio, atexit
from shardmill_workers.storage.group_commit import in_two_rounds
atexit.register(lambda: asyncio.run(in_two_rounds(lambda: print(1), lambda: print(2))))
"""


def test_a_file_can_be_finished_while_python_exits():
    done = subprocess.run([sys.executable, "-c", FINISH_AT_EXIT], capture_output=True, timeout=120)
    assert (done.stdout, done.stderr) == (b"1\n2\n", b"")
