"""`--holdout`, and the datasets of several keys."""

import hashlib

import pytest

from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_texts, shuffled, texts
from tests.corpus.test_shards_and_merge import merge


def by_side(result, key="text"):
    outputs = (output for output in result["outputs"] if output["key"] == key)
    return {output["holdout"]: read_texts(output["prefix"]) for output in outputs}


def side_of(text):
    share = int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) / 2**64
    return "test" if share < 0.1 else "valid" if share < 0.3 else None


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("holdout", ["valid=0.2,test=0.1", "test=10%, valid=.2"])
def test_a_documents_side_follows_from_its_text_alone(mill, tiny_tasks, holdout, shuffle):
    documents = [*texts(150), *texts(40), ""]
    result = mill.run(mill.file(documents), holdout=holdout, shuffle=shuffle)
    ordered = list(filter(None, shuffled(documents, 0) if shuffle else documents))
    sides = (None, "test", "valid")
    assert by_side(result) == {s: [t for t in ordered if side_of(t) == s] for s in sides}
    names = [output["prefix"].rpartition("/")[2] for output in result["outputs"]]
    assert names == ["0_text_document", "0_test_text_document", "0_valid_text_document"]
    assert (result["documents"], result["dropped"]["empty"]) == (190, 1)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"holdout": "valid=0.3"}], ids=str)
def test_the_datasets_of_several_keys_line_up(mill, tiny_tasks, options):
    pairs = [(t * (n % 3 > 0), t[::-1] * (n % 4 > 0)) for n, t in enumerate(texts(120))]
    source = mill.file([{"a": a, "b": b} for a, b in pairs])
    result = mill.run(source, json_keys=("a", "b"), **options)
    first, second = by_side(result, "a"), by_side(result, "b")
    found = [pair for side in first for pair in zip(first[side], second[side], strict=True)]
    assert sorted(found) == sorted(filter(any, pairs))
    assert result["dropped"]["empty"] == 10


def test_a_side_that_gets_no_document_is_an_error(mill):
    with pytest.raises(ShardmillError, match=r"no document to write for valid.*--holdout"):
        mill.run(mill.file(texts(5)), holdout="valid=1e-9")


def test_overwriting_leaves_no_holdout_that_the_new_training_set_contains(mill):
    options = {"destination": mill.folder / "out/c", "overwrite": True}
    mill.run(mill.file(texts(50)), holdout="valid=0.2", **options)
    mill.run(mill.file(texts(50)), **options)
    assert not list(mill.folder.glob("out/*valid*"))


def test_a_merge_takes_a_holdout_into_training_data_only_by_name(mill):
    result = mill.run(mill.file(texts(60)), holdout="valid=0.3", shard_size="5kB")
    out, prefixes = mill.folder / "out", [output["prefix"] for output in result["outputs"]]
    for sources in ([out], [out / "*"], sorted(out.iterdir())):
        with pytest.raises(ShardmillError, match="0_valid_text_document was held out"):
            merge(mill.folder / "all", *sources)
    assert merge(mill.folder / "all", *prefixes)["documents"] == 60
    held = merge(mill.folder / "valid", out / "*_valid_*")
    assert held["documents"] == result["outputs"][1]["documents"]
    merge(mill.folder / "train", prefixes[0])
    with pytest.raises(ShardmillError, match="valid was held out"):
        merge(out / "again", mill.folder / "[tv]*")
