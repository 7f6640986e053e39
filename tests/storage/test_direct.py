"""Writing past the page cache gives the same bytes, whatever the disk makes of it."""

import asyncio
import errno
import fcntl
import os
import random
from itertools import pairwise

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.storage import disks

SIZE = 15_000_000


@pytest.fixture
def direct_writes(monkeypatch):
    """The lengths that were written directly. `trouble` may stand in for such a write."""
    lengths, pwrite = [], os.pwrite

    def watched(descriptor, data, offset):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            return pwrite(descriptor, data, offset)
        assert offset % disks.ALIGNMENT == len(data) % disks.ALIGNMENT == 0
        lengths.append(len(data))
        return getattr(watched, "trouble", pwrite)(descriptor, data, offset)

    watched.lengths, watched.real = lengths, pwrite
    monkeypatch.setattr(os, "pwrite", watched)
    return watched


@pytest.fixture(autouse=True)
def on_a_disk(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    is_disk = disks.is_disk(descriptor)
    os.close(descriptor)
    if not is_disk:
        pytest.skip("the temporary folder is on neither ext4 nor XFS")


def write_in_lanes(path, seed):
    """Three writers at once, each with buffers of every size. Returns what they wrote."""
    chance = random.Random(seed)
    data = chance.randbytes(SIZE)

    async def lane(start, stop):
        async with storage.write_at(str(path), start) as writer:
            writer.bypass_cache()
            while start < stop:
                end = min(stop, start + chance.choice([1, 70_000, 600_000, 1 << 21, 7_000_000]))
                cuts = sorted([start, end, *(chance.randint(start, end) for _ in range(3))])
                await writer.write(*(memoryview(data)[a:b] for a, b in pairwise(cuts)))
                start = end

    async def together():
        bounds = [0, chance.choice([1 << 20, 1_234_567]), chance.randrange(2 << 20, 5 << 20), SIZE]
        await storage.reserve(str(path), SIZE)
        await asyncio.gather(*(lane(*span) for span in pairwise(bounds)))

    asyncio.run(together())
    return data


@pytest.mark.parametrize("seed", range(8))
def test_lanes_that_end_anywhere_make_the_whole_file(tmp_path, direct_writes, seed):
    data = write_in_lanes(tmp_path / "file", seed)
    assert (tmp_path / "file").read_bytes() == data
    assert sum(direct_writes.lengths) > SIZE * 0.8


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("trouble", ["refused", "short"])
def test_what_the_disk_does_not_take_goes_through_the_cache(tmp_path, direct_writes, trouble):
    def short(descriptor, data, offset):
        return direct_writes.real(descriptor, data[:4096], offset)

    direct_writes.trouble = short if trouble == "short" else failing(errno.EINVAL)
    data = write_in_lanes(tmp_path / "file", 0)
    assert direct_writes.lengths
    assert (tmp_path / "file").read_bytes() == data


def test_a_full_disk_is_reported(tmp_path, direct_writes):
    direct_writes.trouble = failing(errno.ENOSPC)
    with pytest.raises(StorageError, match=r"file: the disk .*free some space"):
        write_in_lanes(tmp_path / "file", 0)


def test_other_file_systems_are_written_through_the_cache(tmp_path, direct_writes, monkeypatch):
    monkeypatch.setattr(disks, "is_disk", lambda _: False)
    data = write_in_lanes(tmp_path / "file", 0)
    assert (tmp_path / "file").read_bytes() == data
    assert not direct_writes.lengths
