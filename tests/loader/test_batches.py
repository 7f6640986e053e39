"""What a batch holds, from every kind of dataset and storage."""

import os
import struct
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.loader import TokenLoader, _cache, _documents, _open_files
from shardmill_workers import storage
from tests.loader.support import LENGTH, counting, first_numbers, numbers
from tests.support.datasets import random_sequences, write_dataset, write_flat, write_sharded
from tests.support.files import upload


def assert_windows(batch, documents, length):
    """`batch` is one unshuffled epoch."""
    stream, count = np.concatenate(documents), len(batch["input_ids"])
    assert count == (len(stream) - 1) // length
    assert batch["input_ids"].view(-1).tolist() == stream[: count * length].tolist()
    assert batch["labels"].view(-1).tolist() == stream[1 : count * length + 1].tolist()
    in_document = np.concatenate([np.arange(len(row)) for row in documents])[: count * length]
    positions = np.minimum(in_document, np.arange(count * length) % length)
    assert batch["position_ids"].view(-1).tolist() == positions.tolist()
    assert batch["cu_seqlens"].tolist() == [*np.flatnonzero(positions == 0), count * length]


def one_epoch(data, documents, length, **options):
    count = (sum(map(len, documents)) - 1) // length
    options.update(shuffle=False, document_boundaries=True)
    with TokenLoader(data, length, count, **options) as loader:
        return next(loader)


@pytest.mark.slow
@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    seed=st.integers(0, 999),
    length=st.integers(1, 60),
    cuts=st.lists(st.integers(0, 21), max_size=6).map(sorted),
    dtype=st.sampled_from(["uint16", "int32", "int64"]),
    mapped_files=st.sampled_from([0, 2, 99]),
    remembered=st.sampled_from([0, 1, 18]),
)
def test_windows_across_documents_and_shards(
    tmp_path_factory, seed, length, cuts, dtype, mapped_files, remembered
):
    rows = [*random_sequences(20, longest=12, seed=seed, shortest=0), np.arange(70)]
    data = write_sharded(tmp_path_factory.mktemp("shards") / "d", rows, cuts, dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_open_files, "_MOST_MAPPED_FILES", mapped_files)
        patch.setattr(_documents, "_MOST_REMEMBERED_BITS", remembered)
        assert_windows(one_epoch(data, rows, length), rows, length)


@pytest.mark.parametrize("boundaries", [[0, 3, 3, 4, 9, 12, 12], [0, 12], [0], []])
def test_a_document_may_have_several_sequences(tmp_path, boundaries):
    rows = random_sequences(12, longest=9)
    data = write_dataset(tmp_path / "d", rows, boundaries=boundaries)
    edges = np.cumsum([0, *map(len, rows)])[boundaries[1:]]
    documents = np.split(np.concatenate(rows), edges) if len(edges) else rows
    assert_windows(one_epoch(data, rows, 7), documents, 7)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_micro_batch_has_its_own_boundaries(tmp_path, num_workers):
    data = write_flat(tmp_path / "d", np.arange(17), [3, 7, 7])
    options = {"shuffle": False, "document_boundaries": True, "num_workers": num_workers}
    with TokenLoader(data, 4, 4, micro_batch_size=2, **options) as loader:
        first, second = islice(loader, 2)
    assert first["cu_seqlens"].tolist() == [0, 3, 4, 8]
    assert second["cu_seqlens"].tolist() == [0, 2, 4, 8]
    assert second["position_ids"].tolist() == [[0, 1, 0, 1], [0, 1, 2, 3]]
    assert second["cu_seqlens"].dtype == torch.int32


@pytest.mark.parametrize("shift", [True, False])
def test_labels_in_both_habits(tmp_path, shift):
    data = write_flat(tmp_path / "d", np.arange(99), [99], "int64")
    batch = next(TokenLoader(Path(data), np.int64(8), 3, shift_labels=shift))
    assert list(batch) == ["input_ids", "labels", *["shift_labels"] * shift]
    assert torch.equal(batch["labels"], batch["input_ids"] + shift)
    assert all(t.dtype == torch.int64 and t.is_contiguous() for t in batch.values())
    batch["labels"].fill_(-100)
    assert batch["input_ids"].min() >= 0


def test_each_epoch_is_a_new_shuffle_of_every_sample(data):
    epochs = np.reshape(numbers(TokenLoader(data, LENGTH, 6), 25), (3, 50)).tolist()
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len({*map(tuple, epochs), tuple(range(50)), tuple(first_numbers(data, 50, seed=1))}) == 5


def test_sources_mix_by_weight_and_have_their_own_epochs(tmp_path):
    weights = {counting(tmp_path / f"{n}", 10 + n, 100 * n): w for n, w in enumerate([5, 0.5, 2])}
    weights[write_flat(tmp_path / "narrow", np.arange(1200, 1253), [53])] = 2.5
    drawn = np.array(first_numbers({**weights, "missing": 0}, 2000))
    assert drawn.tolist() == first_numbers(list(weights.items())[::-1], 2000)
    for source, weight in enumerate(weights.values()):
        ahead = np.cumsum(drawn // 100 == source) - np.arange(1, 2001) * weight / 10
        assert np.ptp(ahead) <= 2
        own = drawn[drawn // 100 == source] % 100
        assert sorted(own[10 + source : 20 + 2 * source]) == list(range(10 + source))


def test_a_list_of_sources_is_one_epoch(tmp_path):
    sources = [counting(tmp_path / "a", 7), counting(tmp_path / "b", 30, 7)]
    loader = TokenLoader(sources, LENGTH, 37)
    assert loader.samples_per_epoch == 37
    assert [sorted(numbers(loader, 1)) for _ in range(2)] == [list(range(37))] * 2


def test_a_terabyte_opens_without_a_table(tmp_path):
    sizes = [2**31 - 1] * 256
    data = write_flat(tmp_path / "d", [], sizes)
    os.truncate(f"{data}.bin", 2 * sum(sizes))  # all holes
    loader = TokenLoader(data, 128, 8, document_boundaries=True)
    assert loader.samples_per_epoch == 2**32 - 3
    assert next(loader)["input_ids"].shape == (8, 128)


@pytest.mark.parametrize(("cache_size", "num_workers"), [(1, 0), ("200KB", 1), ("1GB", 0)])
def test_any_store_gives_the_same_batches(tmp_path, store_url, cache_size, num_workers):
    rows = random_sequences(900, longest=400, shortest=0)
    write_sharded(tmp_path / "data" / "d", rows, [400, 401])
    data, cache = f"{upload(tmp_path / 'data', store_url)}/d", tmp_path / "cache"
    options = {"cache_dir": cache, "cache_size": cache_size, "num_workers": num_workers}
    assert_windows(one_epoch(data, rows, 5000, **options), rows, 5000)
    if cache_size == "200KB" and "://" in data:
        assert 0 < sum(file.stat().st_size for file in cache.iterdir()) <= 200_000


def test_the_cache_serves_later_runs_but_never_wrong_bytes(tmp_path, s3_url, monkeypatch):
    def publish(seed):
        rows = random_sequences(300, 900, seed=seed, shortest=900)
        write_dataset(tmp_path / "data" / "d", rows)
        upload(tmp_path / "data", s3_url)
        return rows

    def blocks_fetched(rows):
        lengths.clear()
        batch = one_epoch(f"{s3_url}/d", rows, 2000, cache_dir=tmp_path / "cache", cache_size="1MB")
        assert_windows(batch, rows, 2000)
        return lengths[_cache._BLOCK_BYTES]

    def counted(file, offset=0, length=None, read=storage.read):
        lengths[length] += 1
        return read(file, offset, length)

    lengths, rows = Counter(), publish(1)
    monkeypatch.setattr(storage, "read", counted)
    assert [blocks_fetched(rows), blocks_fetched(rows)] == [8, 0]
    (file,) = (tmp_path / "cache").iterdir()
    content = np.fromfile(file, np.uint8)
    content[1000 :: 1 << 16] ^= 1
    content.tofile(file)
    assert blocks_fetched(rows) == 8
    assert blocks_fetched(publish(2)) == 8


def test_a_damaged_index_gives_no_boundaries(tmp_path):
    data = write_flat(tmp_path / "d", np.zeros(400_000), [2] * 200_000)
    with open(f"{data}.idx", "r+b") as index:
        index.seek(34 + 12 * 200_000 + 8 * 10)
        index.write(struct.pack("<q", 150_000))
    with pytest.raises(ShardmillError, match=r"d\.idx is damaged"):
        next(TokenLoader(data, 64, 2, shuffle=False, document_boundaries=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "world_size": 4}, "6 is not divisible by world_size 4; use 4 or 8"),
        ({"seq_len": 201}, "shorter than one window: it has 201 tokens"),
        ({"micro_batch_size": 4}, "micro_batch_size 4 does not divide a rank's 6"),
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"world_size": 2}, "both rank and world_size"),
        ({"seq_len": 4.0}, "seq_len must be a whole number"),
        ({"global_batch_size": 0}, "global_batch_size must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"seed": None}, "seed must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"data": []}, "from 1 to 10,000 datasets"),
        ({"data": [0.3, "a"]}, "dict of prefixes and weights"),
        ({"data": {"a": float("nan")}}, "the weight of a"),
        ({"data": {"a": 0}}, "every dataset has the weight 0"),
        ({"checkpoint_interval": 5}, "together"),
        ({"resume_step": 5}, "checkpoint_dir"),
        ({"cache_dir": "s3://bucket"}, "local folder"),
    ],
)
def test_wrong_arguments(data, options, message):
    with pytest.raises(ValueError, match=message):
        TokenLoader(**{"data": data, "seq_len": LENGTH, "global_batch_size": 6, **options})


def test_the_global_rank_is_never_assumed(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="one of 4 processes: pass the data-parallel rank"):
        TokenLoader(data, LENGTH, 4)
    assert len(first_numbers(data, 4, rank=0, world_size=1)) == 4
