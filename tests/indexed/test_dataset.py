import asyncio
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import ListedShard, manifest_bytes, open_dataset
from shardmill_workers.storage.scope import storage_scope
from tests.support.datasets import random_sequences, write_dataset, write_flat, write_sharded

SAMPLE = Path(__file__).parent / "samples" / "version-1.manifest.json"
ROWS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]


def fingerprint(location):
    async def main():
        return await (await open_dataset(str(location))).fingerprint()

    return asyncio.run(main())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data(), count=st.integers(1, 12))
def test_shards_read_as_the_merged_pair(tmp_path_factory, data, count):
    folder, rows = tmp_path_factory.mktemp("shards"), random_sequences(count, 4, shortest=0)
    cuts = sorted(data.draw(st.lists(st.integers(0, count), max_size=4)))
    tokens, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    low, high = sorted(data.draw(st.integers(0, len(tokens))) for _ in range(2))
    first = data.draw(st.integers(0, count - 1))
    last = data.draw(st.integers(first + 1, count))

    async def main():
        dataset = await open_dataset(write_sharded(folder / "s", rows, cuts))
        assert (await dataset.read_tokens(low, high)).tolist() == tokens[low:high].tolist()
        assert (await dataset.read_starts(first, last)).tolist() == list(starts[first : last + 1])

    asyncio.run(main())
    assert fingerprint(folder / "s") == fingerprint(
        write_dataset(folder / "p", rows, dtype="int32")
    )


def test_version_1_manifest_opens_and_keeps_its_fingerprint(tmp_path):
    prefix = write_sharded(tmp_path / "corpus", ROWS, [2])
    shutil.copy(SAMPLE, f"{prefix}.manifest.json")
    assert fingerprint(prefix) == "ea03c18e80d95d8160273bb05b968059"
    shards = [ListedShard("corpus-00000", 2, 2, 4), ListedShard("corpus-00001", 2, 2, 6)]
    assert json.loads(manifest_bytes(np.uint16, shards)) == json.loads(SAMPLE.read_text())


def test_the_sampled_fingerprint_never_changes(tmp_path):
    tokens, sizes = np.arange(2_000_000) * 7919 % 50_257, np.tile([5, 15], 100_000)
    assert (
        fingerprint(write_flat(tmp_path / "d", tokens, sizes)) == "2010938a2c9d4aeaa1fed53b6fd8888e"
    )


def test_fingerprint_sees_tokens_and_lengths_but_not_names(tmp_path):
    original = fingerprint(write_dataset(tmp_path / "a", ROWS))
    assert fingerprint(write_dataset(tmp_path / "moved" / "b", ROWS)) == original
    assert fingerprint(write_dataset(tmp_path / "c", [*ROWS[:3], [7, 8, 0, 10]])) != original
    assert fingerprint(write_dataset(tmp_path / "d", [[1, 2], [3, 4], *ROWS[2:]])) != original


def test_fingerprint_of_a_huge_dataset_reads_little(tmp_path):
    prefix = write_flat(tmp_path / "d", [], [1 << 30] * 500)
    os.truncate(f"{prefix}.bin", 1000 << 30)
    with storage_scope(None) as traffic:
        fingerprint(prefix)
    assert 0 < traffic["bytes_read"] < 4 << 20


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_an_editor_opens(tmp_path, encoding):
    prefix = write_sharded(tmp_path / "corpus", ROWS, [2])
    expected = fingerprint(prefix)
    Path(f"{prefix}.manifest.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert fingerprint(f"{prefix}.manifest.json") == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade shardmill"),
        ('"corpus-00001"', '"../corpus-00001"', r"damaged.*shards\[1\]\.name"),
        ('"corpus-00001"', '"corpus-00002"', "corpus-00002.bin does not exist"),
        ('"tokens": 6', '"tokens": 7', "corpus-00001.bin has 12 bytes.*cut short"),
        ('"tokens": 6', '"tokens": "6"', r"damaged.*shards\[1\]\.tokens"),
        ('"uint16"', '"int16"', "is not the shard"),
        ('"uint16"', '["uint16"]', "damaged.*dtype"),
        ("]", "", "not whole JSON"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, old, new, message):
    prefix = write_sharded(tmp_path / "corpus", ROWS, [2])
    Path(f"{prefix}.manifest.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ShardmillError, match=message):
        fingerprint(prefix)


def test_names_of_a_dataset(tmp_path):
    prefix = write_dataset(tmp_path / "corpus_text_document", ROWS)
    assert fingerprint(f"{prefix}.bin") == fingerprint(f"{prefix}.idx") == fingerprint(prefix)
    for near in (tmp_path, tmp_path / "corpus"):
        with pytest.raises(ShardmillError, match=f"did you mean {prefix}"):
            fingerprint(near)
    write_sharded(prefix, ROWS, [1])
    with pytest.raises(ShardmillError, match="names two datasets"):
        fingerprint(prefix)
