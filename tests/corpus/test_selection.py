"""`--shuffle`, `--seed` and `--count`."""

import gzip
import random
from pathlib import Path

import pytest

from shardmill_workers.corpus import sizing
from shardmill_workers.engines.process import ProcessEngine
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import json_lines, read_texts, shuffled, texts
from tests.corpus.test_reading import parquet


def mixed_sources(mill, documents):
    third = len(documents) // 3
    return [
        mill.file(documents[:third], "a.jsonl"),
        mill.file(gzip.compress(json_lines(documents[third : 2 * third])), "b.jsonl.gz"),
        mill.file(parquet([{"text": t} for t in documents[2 * third :]], row_group_size=9), "c"),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_the_order_is_numpys(mill, tiny_tasks, seed):
    chance = random.Random(seed)
    documents = texts(chance.choice([3, 10, 150]), seed, words=chance.choice([5, 30]))
    for at in chance.sample(range(len(documents)), 3):
        documents[at] = chance.choice([f"{at}" * 4000, f"{at}" * 4000, ""])
    count = chance.choice([None, 3, len(documents) // 2 + 2, 1000])
    result = mill.run(*mixed_sources(mill, documents), shuffle=True, seed=seed, count=count)
    selected = shuffled(documents, seed)[:count]
    assert read_texts(result["prefix"]) == [text for text in selected if text]
    assert result["dropped"]["empty"] == selected.count("")


def test_a_shuffle_too_large_for_one_pass_takes_more(mill, tiny_tasks):
    records = [{"text": text, "title": text[:9]} for text in texts(300)]
    result = mill.run(mill.file(records), shuffle=True, json_keys=("text", "title"))
    assert "shuffle 3" in [phase["name"] for phase in result["stats"]["phases"]]
    for output in result["outputs"]:
        assert read_texts(output["prefix"]) == [r[output["key"]] for r in shuffled(records, 0)]


def test_a_shuffle_moves_documents_in_bulk(mill):
    documents = texts(20_000, words=4)
    path = mill.file(gzip.compress(json_lines(documents)))
    result = mill.run(path, shuffle=True, seed=5)
    assert read_texts(result["prefix"]) == shuffled(documents, 5)
    assert result["stats"]["requests"] < 200


@pytest.mark.parametrize("count", [1, 29, 30, 31, 75, 90, 91])
def test_count_takes_the_first_documents(mill, tiny_tasks, count):
    result = mill.run(*mixed_sources(mill, texts(90)), count=count)
    assert read_texts(result["prefix"]) == texts(90)[:count]
    assert bool(result["warnings"]) == (count > 90)


def test_count_reads_and_judges_nothing_beyond_its_documents(mill, tiny_tasks):
    path = mill.file(json_lines(texts(40)) + b"broken\n" + json_lines(texts(9000)))
    result = mill.run(path, count=40)
    assert read_texts(result["prefix"]) == texts(40)
    assert result["stats"]["bytes_read"] < path.stat().st_size / 2
    with pytest.raises(ShardmillError, match="line 41: broken JSON"):
        mill.run(path, count=41)
    assert mill.run(path, count=40, skip_bad=True)["dropped"]["bad"] == 0
    assert mill.run(path, count=41, skip_bad=True)["dropped"]["bad"] == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_bytes_depend_on_neither_workers_nor_tasks(mill, monkeypatch, shuffle):
    sources = mixed_sources(mill, texts(4000))

    def written(engine=None):
        prefix = mill.run(*sources, engine=engine, shuffle=shuffle, append_eod=True)["prefix"]
        return [Path(prefix + suffix).read_bytes() for suffix in (".bin", ".idx")]

    expected = written(ProcessEngine(1))
    assert written(ProcessEngine(3)) == expected
    monkeypatch.setattr(sizing, "task_bytes", lambda _: 20_000)
    assert written() == expected
