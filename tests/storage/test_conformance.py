"""What every store must do. Each test runs on local files, S3, Azure and GCS."""

import asyncio
import pickle
import random
from contextlib import aclosing
from itertools import pairwise

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import ByteRange, Listing
from shardmill_workers.storage.scope import storage_scope
from tests.support.files import read_tree, stream_of, write_tree

DATA = random.Random(0).randbytes(100_000)
ODD_NAMES = [
    "with space",
    "a+b=c&d",
    "100%",
    "%2F%20",
    "what?#this",
    "[0]{1}<2>|*^~`",
    "quote'\"s",
    "naïve-模型-🙂",
    "semi;colon,:@$!()",
    ".hidden",
]


@pytest.fixture(params=["local", "s3", "azure", "gcs"])
def store_url(request, tmp_path):
    is_local = request.param == "local"
    return str(tmp_path) if is_local else request.getfixturevalue(f"{request.param}_url")


def stored(folder, data=DATA, name="file"):
    write_tree(folder, {name: data})
    return asyncio.run(storage.stat(f"{folder}/{name}"))


@pytest.mark.parametrize("data", [b"", b"x", DATA], ids=len)
def test_a_file_reads_back(store_url, data):
    file = stored(store_url, data, "deep/er/file")
    assert (file.location, file.size) == (f"{store_url}/deep/er/file", len(data))
    assert asyncio.run(storage.read(pickle.loads(pickle.dumps(file)))) == data


@pytest.mark.parametrize("told_size", [True, False])
def test_a_large_file_is_written_from_buffers_of_any_size(store_url, told_size):
    chance = random.Random(1)
    data = memoryview(chance.randbytes(18 * MIB + 17))
    cuts = [0, 0, 1, 9 * MIB, *sorted(chance.sample(range(9 * MIB, len(data)), 90)), len(data)]
    pieces = [data[start:stop] for start, stop in pairwise(cuts)]

    async def write():
        async with storage.create(f"{store_url}/big", len(data) if told_size else None) as writer:
            for at in range(0, len(pieces), 3):
                await writer.write(*pieces[at : at + 3])

    asyncio.run(write())
    assert read_tree(store_url) == {"big": data.tobytes()}


def test_a_file_is_replaced_by_a_shorter_one(store_url):
    stored(store_url)
    assert asyncio.run(storage.read(stored(store_url, b"short"))) == b"short"


def test_a_folder_or_nothing_is_no_file(store_url):
    stored(store_url, name="folder/file")
    for location in (store_url, f"{store_url}/folder", f"{store_url}/nothing"):
        assert asyncio.run(storage.stat(location)) is None
    for location in (f"{store_url}/nothing", f"{store_url}/fold", f"{store_url}/folder/file"):
        assert asyncio.run(storage.list_folder(location)) == Listing([], [])
        assert asyncio.run(storage.walk(location)) == []


def test_listings_are_sorted_and_agree_with_stat(store_url):
    write_tree(store_url, dict.fromkeys(["a/2", "a/1", "a/s/t/3", "a/r/4", "ab/5", "a.x"], b"."))
    files, folders, _ = asyncio.run(storage.list_folder(f"{store_url}/a"))
    assert files == [asyncio.run(storage.stat(f"{store_url}/a/{name}")) for name in "12"]
    assert folders == [f"{store_url}/a/r", f"{store_url}/a/s"]
    walked = asyncio.run(storage.walk(f"{store_url}/a"))
    assert walked[:2] == files
    assert [file.location for file in walked[2:]] == [f"{store_url}/a/r/4", f"{store_url}/a/s/t/3"]
    assert asyncio.run(storage.list_folder(store_url)).folders == [
        f"{store_url}/a",
        f"{store_url}/ab",
    ]


def test_odd_names_are_kept_as_they_are(store_url):
    files = {f"{name}/{name}": name.encode() for name in ODD_NAMES}
    write_tree(store_url, files)
    assert read_tree(store_url) == files
    for name in ODD_NAMES:
        (file,) = asyncio.run(storage.list_folder(f"{store_url}/{name}")).files
        assert file.location == f"{store_url}/{name}/{name}"
    asyncio.run(storage.delete([f"{store_url}/{name}" for name in files]))
    assert read_tree(store_url) == {}


def test_ranges_of_several_files_come_back_in_order(store_url):
    contents = [DATA, DATA[::-1]]
    files = [stored(store_url, data, f"file{index}") for index, data in enumerate(contents)]
    chance = random.Random(2)
    wanted = [(0, 0, 0), (1, len(DATA), 0), (0, len(DATA) - 1, 1), (1, 0, len(DATA))]
    wanted += [
        (index % 2, chance.randrange(90_000), chance.randrange(9_000)) for index in range(50)
    ]
    blocks = asyncio.run(storage.read_ranges([ByteRange(files[i], *span) for i, *span in wanted]))
    assert blocks == [contents[i][offset : offset + length] for i, offset, length in wanted]


def test_a_stream_yields_the_blocks_of_a_span(store_url):
    async def blocks(file):
        async with aclosing(stream_of(file, 5, 70_005, 30_000)) as stream:
            return [block async for block in stream]

    expected = [DATA[5:30_005], DATA[30_005:60_005], DATA[60_005:70_005]]
    assert asyncio.run(blocks(stored(store_url))) == expected


@pytest.mark.parametrize("offset", [len(DATA) - 1, len(DATA) + 5])
def test_a_range_past_the_end_fails(store_url, offset):
    with pytest.raises(StorageError, match=f"{store_url}/file ends before byte"):
        asyncio.run(storage.read(stored(store_url), offset, 2))


@pytest.mark.parametrize("replacement", [DATA[::-1], b"short"], ids=len)
def test_a_file_that_changed_since_its_listing_is_not_read(store_url, replacement):
    file = stored(store_url)
    while stored(store_url, replacement) == file:  # a local clock ticks in milliseconds
        pass
    with pytest.raises(StorageError, match=f"{store_url}/file changed while the job ran") as raised:
        asyncio.run(storage.read(file, 50_000, 10))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_deleting_skips_what_is_missing_and_reading_it_fails(store_url):
    file = stored(store_url)
    write_tree(store_url, {"kept": b"1", "other": b"2"})
    asyncio.run(storage.delete([f"{store_url}/{name}" for name in ("no", "file", "nor", "other")]))
    assert read_tree(store_url) == {"kept": b"1"}
    with pytest.raises(StorageError, match=f"{store_url}/file(: it does not exist| changed)"):
        asyncio.run(storage.read(file))


def test_traffic_is_counted_and_roots_are_honoured(store_url):
    with storage_scope([f"{store_url}/root"]) as traffic:
        asyncio.run(storage.read(stored(f"{store_url}/root"), 10, 500))
        with pytest.raises(StorageError, match="outside the daemon's roots"):
            stored(f"{store_url}/root2")
    assert (traffic["bytes_written"], traffic["bytes_read"]) == (len(DATA), 500)
    assert traffic["requests"] >= 3
