"""Looking into a dataset: `inspect`, `verify` and `IndexedDataset`."""

import asyncio
import os
import pickle

import numpy as np
import pytest

from shardmill import InspectRequest, VerifyRequest
from shardmill.cli.inspect import command as inspect_command
from shardmill.cli.terminal import printing_safely
from shardmill.cli.verify import command as verify_command
from shardmill.loader import IndexedDataset
from shardmill_workers.corpus import inspection, shards
from shardmill_workers.errors import ShardmillError, VerificationError
from shardmill_workers.formats.indexed import is_dataset
from tests.corpus.samples import texts
from tests.support import jobs
from tests.support.datasets import random_sequences, write_dataset, write_sharded
from tests.support.files import upload


def inspect(source, show=0, tokenizer=None):
    return jobs.run(InspectRequest(source=source, show=show, tokenizer=tokenizer))


def verify(source, tokenizer=None):
    return jobs.run(VerifyRequest(source=source, tokenizer=tokenizer))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shards, "INDEX_BLOCK", 3)
    monkeypatch.setattr(inspection, "_BLOCK_TOKENS", 50)
    monkeypatch.setattr(inspection, "_TASK_TOKENS", 400)


def findings(*arguments):
    with pytest.raises(VerificationError) as caught:
        verify(*arguments)
    return caught.value.result


def test_inspect_counts_and_decodes(mill, capsys):
    documents = ["clear \x1b[2J", *texts(40)]
    prefix = mill.run(mill.file(documents), append_eod=True, shard_size=40)["prefix"]
    result, lengths = inspect(prefix, 3), [len(text.encode()) + 1 for text in documents]
    assert (result["documents"], result["tokens"], result["eod_id"]) == (41, sum(lengths), 256)
    assert [result["lengths"][key] for key in ("min", "median", "max")] == sorted(lengths)[::20]
    assert [shown["text"] for shown in result["shown"]] == [f"{t}<end>" for t in documents[:3]]
    with printing_safely():
        inspect_command.show(result)
    printed = capsys.readouterr().out
    assert "(257 ids)" in printed and "clear \\x1b[2J<end>" in printed
    assert verify(prefix)["ok"]


def test_megatrons_own_pair_is_shown_as_ids_or_by_a_named_tokenizer(tmp_path, byte_tokenizer):
    prefix = write_dataset(tmp_path / "d", [[104], [105], [300]], boundaries=[0, 2, 3])
    result = inspect(prefix, 5)
    assert (result["tokenizer"], result["documents"], result["sequences"]) == (None, 2, 3)
    assert [(d["ids"], d["text"]) for d in result["shown"]] == [([104, 105], None), ([300], None)]
    assert inspect(prefix, 1, str(byte_tokenizer))["shown"][0]["text"] == "hi"
    assert "--tokenizer" in verify(prefix)["warnings"][0]
    (damaged,) = findings(prefix, str(byte_tokenizer))["damaged"]
    assert damaged["problem"] == "token 2 is 300, which is outside a vocabulary of 257"


def test_another_tokenizer_than_the_records_decodes_nothing(mill):
    words = b'{"model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}}'
    prefix = mill.run(mill.file(["b"]), tokenizer=(path := mill.file(words, "t.json")))["prefix"]
    path.write_bytes(words.replace(b'"b"', b'"c"'))
    result = inspect(prefix, 1)
    assert result["shown"][0]["text"] is None and "is not the tokenizer" in result["warnings"][0]
    with pytest.raises(ShardmillError, match="is not the tokenizer"):
        verify(prefix, str(path))


@pytest.mark.parametrize(
    ("suffix", "offset", "data", "problem"),
    [
        (".bin", 2 * 333, b"\xff\x7f", "token 333 is 32,767"),
        (".bin", 2 * 769, b"\0\0", "document 69 does not end with"),
        (".bin", 2 * 880, b"\0\0", "belongs to another index"),
        (".idx", 34 + 4 * 50, b"\1", "sequence 50 has 1 tokens"),
        (".idx", 34 + 12 * 80 + 8 * 40, b"\0", "do not rise"),
        (".idx", 34 + 12 * 80 + 8 * 80, b"\x4f", "do not hold all"),
        (".record.json", 0, b"x", "record.json is not whole JSON"),
    ],
)
def test_verify_names_the_damage(mill, capsys, suffix, offset, data, problem):
    prefix = mill.run(mill.file(["ten tokens"] * 80), append_eod=True)["prefix"]
    with open(prefix + suffix, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    assert asyncio.run(is_dataset(prefix)) and asyncio.run(is_dataset(prefix + suffix))
    verify_command.show(result := findings(prefix))
    assert not result["ok"] and problem in capsys.readouterr().out


def test_a_record_of_a_pair_that_was_written_anew_is_not_believed(mill):
    prefix = write_dataset(mill.run(mill.file(["a"]))["prefix"], [[500, 501]])
    assert inspect(prefix)["tokenizer"] is None
    assert "describes other files" in findings(prefix)["damaged"][0]["problem"]


def test_weights_and_folders_are_no_datasets(mill):
    weights = mill.file(b"PK", "run/pytorch_model.bin")
    assert not any(asyncio.run(is_dataset(str(path))) for path in (weights, weights.parent))


def test_indexed_dataset_reads_each_document_from_any_store(tmp_path, store_url):
    rows = random_sequences(30, longest=5, shortest=0)
    write_sharded(tmp_path / "data/d", rows, [0, 7, 7, 20])
    write_dataset(tmp_path / "data/s", rows, dtype="int32", boundaries=[0, 4, 4, 30])
    folder = upload(tmp_path / "data", store_url)
    dataset = pickle.loads(pickle.dumps(IndexedDataset(f"{folder}/d")))
    assert [row.tolist() for row in dataset] == [row.tolist() for row in rows]
    sentences = IndexedDataset(f"{folder}/s")
    assert (len(sentences), len(sentences[1]), sentences[0].dtype) == (3, 0, np.int32)
    assert sentences[-1].tolist() == np.concatenate(rows[4:]).tolist()
    with pytest.raises(IndexError):
        sentences[3]
