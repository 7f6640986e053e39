import asyncio
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError
from shardmill_workers.formats.indexed import IndexWriter, PairWriter, open_pair, writer
from tests.support.datasets import random_sequences, write_dataset, write_flat

ROWS = [[1, 2, 3], [], [65_000, 4], [5]]


def read_all(prefix):
    async def main():
        pair = await open_pair(str(prefix))
        tokens = await pair.read_tokens(0, pair.tokens)
        starts = await pair.read_starts(0, pair.sequences)
        await pair.read_boundaries(0, pair.documents)
        return pair.dtype, [row.tolist() for row in np.split(tokens, starts[1:-1])]

    return asyncio.run(main())


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("rows", [ROWS, [[7, 8, 9, 10]], [[], [], [7, 8]], [[7, 8], []]])
@pytest.mark.parametrize(
    ("dtype", "code"), [("uint16", 8), ("uint16", 6), ("uint32", 7), ("uint64", 8), ("int32", 4)]
)
def test_clashing_codes_are_told_apart(tmp_path, dtype, code, rows):
    assert read_all(write_dataset(tmp_path / "d", rows, dtype=dtype, code=code)) == (dtype, rows)


@pytest.mark.parametrize("rows", [ROWS, [[7, 8, 9]]])
@pytest.mark.parametrize(("dtype", "code"), [("float64", 6), ("float64", 7), ("float32", 7)])
def test_megatron_floats_are_never_read_as_integers(tmp_path, dtype, code, rows):
    with pytest.raises(UnsupportedError, match=dtype):
        read_all(write_dataset(tmp_path / "d", rows, dtype=dtype, code=code))


def test_uint64_cut_to_a_quarter_is_not_taken_for_uint16(tmp_path):
    prefix = write_dataset(tmp_path / "d", ROWS, dtype="uint64", code=8)
    os.truncate(f"{prefix}.bin", 12)
    with pytest.raises(DamagedFileError, match=r"48 bytes of uint64.*cut short"):
        read_all(prefix)


def test_a_multimodal_index_opens(tmp_path):
    prefix = write_dataset(tmp_path / "d", ROWS)
    with open(f"{prefix}.idx", "ab") as index:
        index.write(bytes(len(ROWS)))
    assert read_all(prefix)[1] == ROWS


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_every_cut_is_refused_by_name(tmp_path, suffix):
    prefix = write_dataset(tmp_path / "d", ROWS)
    for size in reversed(range(os.path.getsize(prefix + suffix))):
        os.truncate(prefix + suffix, size)
        with pytest.raises(DamagedFileError, match=rf"d\{suffix}.*cut short"):
            read_all(prefix)


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"TNTIDX\0\0", "lazy"),
        (0, b"PK", "not the index"),
        (9, b"\2", "version 2"),
        (17, b"\x63", "dtype code 99"),
        (18, struct.pack("<Q", 1 << 60), "cut short"),
        (34 + 8, struct.pack("<i", 1), "sequence 2 has 1 tokens"),
        (34 + 48 + 8, struct.pack("<q", 9), "boundaries"),
    ],
)
def test_damage_is_named(tmp_path, offset, data, message):
    prefix = write_dataset(tmp_path / "d", ROWS)
    patch(f"{prefix}.idx", offset, data)
    with pytest.raises(ShardmillError, match=message):
        read_all(prefix)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(offset=st.integers(0, 34 + 12 * len(ROWS) - 1), flip=st.integers(1, 255))
def test_a_changed_index_byte_never_gives_other_rows(tmp_path_factory, offset, flip):
    prefix = write_dataset(tmp_path_factory.mktemp("flip") / "d", ROWS, dtype="int32")
    patch(f"{prefix}.idx", offset, bytes([Path(f"{prefix}.idx").read_bytes()[offset] ^ flip]))
    try:
        assert read_all(prefix)[1] == ROWS
    except ShardmillError as error:
        assert "d.idx" in str(error)


def test_offsets_past_4_gib(tmp_path):
    sizes = np.array([2**31 - 1, 2**31 - 1, 3], np.int32)

    async def main():
        async with IndexWriter(f"{tmp_path}/d.idx", "int32", "megatron", 3, 1) as index:
            await index.write_sizes(sizes)
            await index.write_offsets(sizes)
            await index.write_boundaries(np.array([0, 3]))
        with open(tmp_path / "d.bin", "wb") as sparse:
            sparse.seek(8 * (2**31 - 1))
            sparse.write(np.int32([7, 8, 9]).tobytes())
        pair = await open_pair(f"{tmp_path}/d")
        return await pair.read_tokens(*(await pair.read_starts(2, 3)).tolist())

    assert asyncio.run(main()).tolist() == [7, 8, 9]


@pytest.mark.parametrize(("dialect", "code"), [("megatron", 8), ("deepspeed", 6)])
def test_streamed_pair_has_the_bytes_of_the_format(tmp_path, monkeypatch, dialect, code):
    monkeypatch.setattr(writer, "_BLOCK_ENTRIES", 4)
    rows = random_sequences(30, shortest=0)

    async def main():
        async with PairWriter(f"{tmp_path}/a.bin", f"{tmp_path}/a.idx", "uint16", dialect) as pair:
            for part in (rows[:20], rows[20:]):
                await pair.write_tokens(np.concatenate(part))
                pair.add_sequences(np.array([len(row) for row in part]))
                pair.add_documents(np.full(len(part) // 2, 2))

    asyncio.run(main())
    write_dataset(tmp_path / "b", rows, code=code, boundaries=range(0, 31, 2))
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("sizes", "error"),
    [([1], ValueError), ([1, 1, 1], ValueError), ([1, 2**31], UnsupportedError)],
)
def test_an_index_refuses_entries_that_it_cannot_hold(tmp_path, sizes, error):
    async def main():
        async with IndexWriter(f"{tmp_path}/d.idx", "int32", "megatron", 2, 1) as index:
            await index.write_sizes(np.array(sizes))

    with pytest.raises(error):
        asyncio.run(main())


def test_a_pair_without_sequences_opens(tmp_path):
    pair = asyncio.run(open_pair(write_flat(tmp_path / "d", [], [])))
    assert (pair.sequences, pair.documents, pair.tokens) == (0, 0, 0)
