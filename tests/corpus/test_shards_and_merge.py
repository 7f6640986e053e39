"""`--shard-size`, and joining datasets."""

import asyncio
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from shardmill_workers.corpus.request import MergeRequest
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import open_dataset
from shardmill_workers.storage.local_writer import LocalWriter
from tests.corpus.samples import read_documents, read_texts, shuffled, texts
from tests.support import jobs


def merge(destination, *sources, **options):
    source = tuple(map(str, sources))
    return jobs.run(MergeRequest(source=source, destination=str(destination), **options))


def shard_prefixes(prefix):
    manifest = json.loads(Path(f"{prefix}.manifest.json").read_text())
    return [Path(prefix).with_name(shard["name"]) for shard in manifest["shards"]]


def write_index(prefix, sizes, boundaries, code=8, width=2):
    offsets = np.cumsum([0, *sizes], dtype="<i8")[:-1] * width
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sizes), len(boundaries))
    arrays = [np.array(sizes, "<i4"), offsets, np.array(boundaries, "<i8")]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def write_pair(prefix, documents, code=8, dtype="<u2"):
    rows = [row for document in documents for row in document]
    np.array([token for row in rows for token in row], dtype).tofile(f"{prefix}.bin")
    boundaries = np.cumsum([0, *map(len, documents)])
    write_index(prefix, list(map(len, rows)), boundaries, code, np.dtype(dtype).itemsize)
    return prefix


def random_documents(chance):
    def row():
        return [chance.randrange(1 << 16) for _ in range(chance.choice([0, 1, 3, 8, 60]))]

    return [
        [row() for _ in range(chance.choice([0, 1, 1, 2, 12]))]
        for _ in range(chance.choice([0, 1, 30]))
    ]


@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_are_full_and_open_as_one_dataset(mill, tiny_tasks, shuffle):
    documents = [*texts(70), "x" * 4000, *texts(30, seed=1)]
    result = mill.run(mill.file(documents), shard_size="3kB", shuffle=shuffle)
    expected = shuffled(documents, 0) if shuffle else documents
    shards = [read_texts(prefix) for prefix in shard_prefixes(result["prefix"])]
    assert [text for shard in shards for text in shard] == expected
    assert len(shards) == result["outputs"][0]["shards"]
    for shard, following in zip(shards, [*shards[1:], None], strict=True):
        size = 2 * len("".join(shard).encode())
        assert size <= 3000 or len(shard) == 1
        assert following is None or size + 2 * len(following[0].encode()) > 3000

    async def read_all():
        dataset = await open_dataset(result["prefix"])
        return await dataset.read_tokens(0, dataset.tokens)

    assert bytes(asyncio.run(read_all()).tolist()).decode() == "".join(expected)


def test_overwriting_leaves_no_shard_or_pair_of_the_old_output(mill):
    source, prefix = mill.file(texts(50)), mill.folder / "out/c"
    for shard_size, files in [("2kB", None), ("1GB", 4), (None, 3), ("1GB", 4)]:
        mill.run(source, destination=prefix, shard_size=shard_size, overwrite=True)
        assert files in (None, len(list(prefix.parent.iterdir())))


@pytest.mark.parametrize("seed", range(12))
def test_a_merge_keeps_every_sequence_and_document(tmp_path, tiny_tasks, seed):
    chance = random.Random(seed)
    datasets = [random_documents(chance) for _ in range(4)] + [[[[1]]]]
    sources = [
        write_pair(tmp_path / f"in{number}", documents, code=chance.choice([6, 8]))
        for number, documents in enumerate(datasets)
    ]
    expected = [document for documents in datasets for document in documents]
    assert merge(tmp_path / "whole", *sources)["documents"] == len(expected)
    assert read_documents(tmp_path / "whole") == expected
    merge(tmp_path / "cut", *sources, shard_size=str(chance.choice([100, 900])))
    shards = map(read_documents, shard_prefixes(tmp_path / "cut"))
    assert [document for shard in shards for document in shard] == expected
    merge(tmp_path / "again", tmp_path / "cut")
    for suffix in (".bin", ".idx"):
        again, whole = (tmp_path / f"{name}{suffix}" for name in ("again", "whole"))
        assert again.read_bytes() == whole.read_bytes()


def test_folders_globs_and_a_shells_expansion_name_each_dataset_once(mill):
    folder = mill.folder / "in"
    mill.run(mill.file(["a", "b"]), destination=folder / "1")
    mill.run(mill.file(["c", "d"]), destination=folder / "2", shard_size="2")
    ways = [[folder], [folder / "*"], [folder / "?_text_document"], sorted(folder.iterdir())]
    for number, sources in enumerate(ways):
        result = merge(mill.folder / f"all{number}", *sources)
        assert read_texts(result["prefix"]) == ["a", "b", "c", "d"]
    again = folder / "2_text_document", folder / "2_text_document-00001.idx"
    assert read_texts(merge(mill.folder / "again", *again)["prefix"]) == ["c", "d", "d"]


def test_datasets_that_do_not_fit_together_are_refused(tmp_path):
    good = write_pair(tmp_path / "good", [[[1, 2]], [[3]]])
    wide = write_pair(tmp_path / "wide", [[[70_000]]], code=4, dtype="<i4")
    cut = write_pair(tmp_path / "cut", [[[1, 2]], [[3]]])
    Path(f"{cut}.bin").write_bytes(b"\1\0")
    unended = write_pair(tmp_path / "unended", [[[1, 2]], [[3]]])
    write_index(unended, [2, 1], [0, 1])
    for other, reason in [
        (wide, "different tokenizers"),
        (cut, "cut short"),
        (unended, "ending every document"),
        (tmp_path / "absent", "there is no dataset"),
    ]:
        with pytest.raises(ShardmillError, match=reason):
            merge(tmp_path / "out/all", good, other)
    with pytest.raises(ShardmillError, match="both a source and a part of the output"):
        merge(good, good, good, overwrite=True)
    assert not (tmp_path / "out").exists()


def test_offsets_pass_4_gib(tmp_path, monkeypatch):
    """The files are sparse: blocks of zeros are read and counted, but never reach the disk."""
    write_all = LocalWriter._write_all

    def leaving_holes(self, descriptor, buffers):
        if any(np.frombuffer(buffer, np.uint8).max(initial=0) for buffer in buffers):
            return write_all(self, descriptor, buffers)
        self._position += sum(map(len, buffers))
        return None

    monkeypatch.setattr(LocalWriter, "_write_all", leaving_holes)
    length, large = 550_000_000, tmp_path / "large"
    write_index(large, [length, length], [0, 1, 2])
    with open(f"{large}.bin", "wb") as file:
        file.seek(4 * length - 2)
        file.write(b"\7\0")
    small = write_pair(tmp_path / "small", [[[1, 2, 3]]])
    assert merge(tmp_path / "all", large, large, small)["tokens"] == 4 * length + 3
    offsets = np.fromfile(tmp_path / "all.idx", "<i8", 5, offset=34 + 4 * 5)
    assert offsets.tolist() == [2 * length * at for at in range(5)]
    assert offsets[-1] > 1 << 32
    assert np.fromfile(tmp_path / "all.bin", "<u2", offset=offsets[-1] - 2).tolist() == [7, 1, 2, 3]


def test_a_folder_does_not_give_an_earlier_merge_beside_its_parts(mill):
    source, out = mill.file(texts(5)), mill.folder / "out"
    parts = [mill.run(source, append_eod=ends)["prefix"] for ends in (True, False)]
    assert "--append-eod" in merge(out / "both", out)["warnings"][0]
    with pytest.raises(ShardmillError, match=r"both is a merge of .*taken twice"):
        merge(mill.folder / "all", out)
    assert merge(mill.folder / "all", *parts, out / "both")["documents"] == 20
