"""The zip and pickle readers on seeded mutations and past their limits; torch judges the writer."""

import asyncio
import io
import pickle
import random
import zipfile
from argparse import Namespace
from collections import OrderedDict
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats import zip_reader, zip_writer
from shardmill_workers.formats.dtypes import UINT8
from shardmill_workers.formats.pickle_reader import read_pickle
from shardmill_workers.formats.pickle_writer import write_pickle
from shardmill_workers.formats.torch_pickle import new_tensor, read_tree, write_tree

LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
TREES = st.recursive(
    LEAVES | st.frozensets(st.integers()),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(), inner).map(OrderedDict)
        | st.builds(Namespace, value=inner)
    ),
    max_leaves=12,
)


def saved():
    stream = io.BytesIO()
    torch.save({"a": torch.arange(50.0), "b": [torch.ones(2, 3).T, Namespace(x=1)]}, stream)
    return stream.getvalue()


def mutations(original, count):
    generator = random.Random(0)
    for _ in range(count):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            place = generator.randrange(len(data))
            data[place : place + generator.choice([0, 1, 1, 4])] = generator.randbytes(1)
        yield bytes(data)


async def entries_of(read_at, size, **options):
    async def read(spans):
        return [memoryview(read_at(offset, length)) for offset, length in spans]

    return await zip_reader.read_entries(size, read, "file", **options)


def entries_in(data, **options):
    return entries_of(lambda offset, length: data[offset : offset + length], len(data), **options)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(TREES, st.integers(2, 5))
def test_a_pickle_is_written_back_as_it_was(tree, protocol):
    inert = read_pickle(io.BytesIO(pickle.dumps(tree, protocol)), "file")
    assert pickle.loads(write_pickle(inert)) == tree


def test_mutated_pickles_are_read_or_refused():
    original, refused = zipfile.ZipFile(io.BytesIO(saved())).read("archive/data.pkl"), 0
    for data in mutations(original, 3000):
        try:
            read_tree(io.BytesIO(data), "file")
        except ShardmillError as error:
            refused += str(error).startswith("file")
    assert refused > 1500


def test_mutated_zips_give_entries_inside_the_file_or_are_refused():
    async def count_read():
        read = 0
        for data in mutations(saved(), 2000):
            with suppress(ShardmillError):
                found = await entries_in(data, read_headers=len(data) % 2 == 0)
                assert all(0 <= e.offset <= e.offset + e.size <= len(data) for e in found)
                read += 1
        return read

    assert 0 < asyncio.run(count_read()) < 2000


def doubled(levels):
    value = ()
    for _ in range(levels):
        value = (value, value)
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "nested"),
        (doubled(60), "expands"),
        (b"\x80\x05\x96" + (1 << 50).to_bytes(8, "little"), "cut short"),
    ],
    ids=["lists", "a key of tuples", "doubling", "a huge length"],
)
def test_pickles_past_the_limits_are_refused(data, limit):
    with pytest.raises(ShardmillError, match=limit):
        read_pickle(io.BytesIO(data), "file")


def test_too_many_entries_are_refused(monkeypatch):
    monkeypatch.setattr(zip_reader, "MOST_ENTRIES", 3)
    with pytest.raises(ShardmillError, match="more than 3 entries"):
        asyncio.run(entries_in(saved()))


def test_torch_reads_entries_at_and_past_4_gib(tmp_path):
    sizes = [(1 << 32) + 5, 3]
    pickled, _ = write_tree([new_tensor(UINT8, (size,), None) for size in sizes])
    with open(tmp_path / "sparse.pt", "w+b") as file:
        for segment in zip_writer.lay_out(pickled, sizes):
            if isinstance(segment, int):
                file.seek(sizes[segment] - 1, io.SEEK_CUR)
                file.write(bytes([segment + 1]))
            else:
                file.write(getattr(segment, "template", segment))
        size = file.tell()

        def read_at(offset, length):
            file.seek(offset)
            return file.read(length)

        found = asyncio.run(entries_of(read_at, size))[-2:]
        assert [read_at(e.offset + e.size - 1, 1) for e in found] == [b"\x01", b"\x02"]
    loaded = torch.load(tmp_path / "sparse.pt", mmap=True, weights_only=True)
    assert [(len(tensor), tensor[-1]) for tensor in loaded] == [(sizes[0], 1), (3, 2)]
