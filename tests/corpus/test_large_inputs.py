"""Long records, and one large compressed file."""

import asyncio
import gzip
import random

import numpy as np
import pytest
from tokenizers import normalizers, pre_tokenizers, processors

from shardmill_workers.corpus import following, scan_task, sizing, spooling
from shardmill_workers.corpus.tokenizing import long_texts
from shardmill_workers.corpus.tokenizing.encoder import Encoder
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import json_lines, read_rows, texts
from tests.corpus.test_tokenizers import ids_of, saved, trained
from tests.support.datasets import folder_bytes


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
@pytest.mark.parametrize(
    "parts",
    [
        {"post_processor": processors.RobertaProcessing(("</s>", 1), ("<s>", 0))},
        {"normalizer": normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("the")])},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)},
        {"normalizer": normalizers.Replace("the of", "mill")},
    ],
    ids=["both ends", "start of text", "no words", "across a space"],
)
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(mill, monkeypatch, parts, engine):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(long_texts, "_CONTEXT", 40)
    documents = ["short", " ".join(texts(150)), "the of " * 300, "x" * 900, "short"]
    path = saved(mill, tokenizer := trained(**parts))
    result = mill.run(mill.file(documents), tokenizer=path, tokenizer_engine=engine)
    assert read_rows(result["prefix"]) == ids_of(tokenizer, documents)


def test_the_pieces_are_short():
    lengths = []

    def encode(piece):
        lengths.append(len(piece))
        return np.array([len(word) for word in piece.split()])

    assert len(long_texts.encode_in_pieces("two " * 400_000, encode)) == 400_000
    assert max(lengths) < 1.1 * long_texts.PIECE_CHARACTERS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_record_that_takes_too_much_memory_is_named(mill, monkeypatch, pack):
    def short_of_memory(self, columns, *rest, **more):
        if max(map(len, columns[0])) > 1000:
            raise MemoryError
        return encode(self, columns, *rest, **more)

    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", short_of_memory)
    path = mill.file(pack(json_lines([*texts(2000), "x" * 5_000_000])), "books.jsonl")
    with pytest.raises(ShardmillError, match=r"books\.jsonl, line 2001: a record of about"):
        mill.run(path)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "holdout": "valid=0.2"}], ids=str)
def test_a_large_compressed_file_is_tokenized_while_it_is_read(mill, monkeypatch, options):
    monkeypatch.setattr(sizing, "task_bytes", lambda _: 2000)
    monkeypatch.setattr(scan_task, "_FRAME_BYTES", 1)
    chance, ahead = random.Random(0), []
    records = [{"text": t, "title": t[: chance.randrange(3)]} for t in texts(12_000, words=20)]
    path = mill.file(gzip.compress(json_lines(records), 1))
    tokenize, finish = following._tokenize, spooling.Spooler.finish

    async def noting(*arguments):
        ahead.append(await tokenize(*arguments))
        return ahead[-1]

    async def finish_late(self):
        spools = await finish(self)
        async with asyncio.timeout(100):
            while len(ahead) < 2:
                await asyncio.sleep(0.01)
        return spools

    options = {**options, "json_keys": ("text", "title")}
    mill.run(path, destination=mill.folder / "alone/c", engine=InlineEngine(1), **options)
    monkeypatch.setattr(following, "_tokenize", noting)
    monkeypatch.setattr(spooling.Spooler, "finish", finish_late)
    mill.run(path, destination=mill.folder / "followed/c", engine=InlineEngine(3), **options)
    assert folder_bytes(mill.folder / "followed") == folder_bytes(mill.folder / "alone")


def test_a_difference_between_engines_that_a_follower_saw_counts_for_all(mill, monkeypatch):
    async def differing(_settings, _follower):
        return {"ahead": [], "disagreement": "fastokens gave other ids"}

    monkeypatch.setattr(sizing, "task_bytes", lambda _: 500)
    monkeypatch.setattr(following, "_follow", differing)
    path = mill.file(gzip.compress(json_lines(texts(300))))
    result = mill.run(path, tokenizer=saved(mill, trained()), engine=InlineEngine(2))
    assert result["tokenizer"]["engine"] == "tokenizers"
    assert "fastokens gave other ids" in result["warnings"][0]
