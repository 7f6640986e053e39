"""The jobs as functions: their fields, results and errors."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import shardmill
from tests.support.checkpoints import (
    assert_same_bits,
    copy_of,
    read_weights,
    rewrite,
    source,
    weight_truth,
)
from tests.support.datasets import read_rows
from tests.support.files import read_tree, upload
from tests.support.jobs import shardmill as command

CASE = "z2-plain-dp3"


def test_every_exported_name_is_there():
    assert all(getattr(shardmill, name) for name in shardmill.__all__)
    assert shardmill.inspect.__module__.startswith("shardmill.")


def test_threads_convert_side_by_side(tmp_path):
    def convert(name):
        return shardmill.convert(source(CASE), tmp_path / name, format=name, workers=1)

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(convert, ["safetensors", "torch"]))
    for result in results:
        assert_same_bits(read_weights(result["folder"]), weight_truth(CASE))


def test_inspect_returns_what_the_command_prints():
    printed = json.loads(command("inspect", source(CASE), "--tensors", "--json").stdout)["result"]
    assert shardmill.inspect(source(CASE), tensors=True) | {"stats": 0} == printed | {"stats": 0}


def test_a_bucket_is_read_and_written(s3_url, tmp_path):
    run = upload(source(CASE), f"{s3_url}/run")
    shardmill.convert(run, f"{s3_url}/out", format="safetensors", workers=1)
    weights = read_tree(f"{s3_url}/out")["model.safetensors"]
    (tmp_path / "model.safetensors").write_bytes(weights)
    assert_same_bits(read_weights(tmp_path), weight_truth(CASE))


def test_a_corpus_is_tokenized_merged_analyzed_and_verified(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(vocabulary := tmp_path / "tokenizer.json"))
    (tmp_path / "1.jsonl").write_text('{"body": "b c"}\n')
    (tmp_path / "2.jsonl").write_text('{"body": "c a b"}\n{"body": "a"}\n')
    files = (tmp_path / f"{number}.jsonl" for number in (1, 2))
    fields = {"tokenizer": vocabulary, "json_keys": ["body"], "count": np.int64(2), "workers": 1}
    shardmill.preprocess(files, tmp_path / "part", **fields)
    with pytest.warns(UserWarning, match="more than once") as caught:
        shardmill.merge([tmp_path / "part_body_document"] * 2, tmp_path / "all", workers=1)
    assert caught[0].filename == __file__
    assert np.fromfile(tmp_path / "all.bin", "uint16").tolist() == [1, 2, 2, 0, 1] * 2
    shardmill.analyze(tmp_path / "all", tmp_path / "index", metrics=["seqlen"], workers=1)
    lengths = read_rows(tmp_path / "index/seqlen/seqlen_sample_to_metric")
    assert [row[0] for row in lengths] == [2, 3, 2, 3]

    assert shardmill.verify(tmp_path / "all", workers=1)["ok"]
    (tmp_path / "all.bin").write_bytes(b"\xff" * (tmp_path / "all.bin").stat().st_size)
    with pytest.raises(shardmill.VerificationError, match="all") as raised:
        shardmill.verify(tmp_path / "all", workers=1)
    assert raised.value.result["ok"] is False


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("fromat", {"fromat": "hf"}),
        ("format", {"format": "onnx"}),
        ("overwrite", {"overwrite": "false"}),
        ("dp", {"format": "zero"}),
        ("dp", {"format": "zero", "dp": "4"}),
        ("dp", {"format": "zero", "dp": True}),
        ("kind", {"kind": "merge"}),
        ("workers", {"workers": 0}),
        ("workers", {"workers": 1.5}),
        ("engine", {"engine": "spark"}),
        ("on_progress", {"on_progress": True}),
        ("source", {"source": None}),
        ("source", {"source": ["a", "b"]}),
        ("destination", {"destination": "ftp://host/out"}),
    ],
)
def test_a_wrong_field_is_named(field, fields, tmp_path):
    with pytest.raises(shardmill.UsageError) as raised:
        shardmill.convert(**{"source": source(CASE), "destination": tmp_path / "out"} | fields)
    assert raised.value.field == field
    assert not any(tmp_path.iterdir())


def test_sources_without_an_order_are_refused(tmp_path):
    with pytest.raises(shardmill.UsageError, match="source must be"):
        shardmill.merge({"a", "b"}, tmp_path / "all")


def test_a_half_saved_source_is_not_ready(tmp_path):
    (lost := next(copy_of(CASE, tmp_path).glob("*rank_1_*"))).unlink()
    with pytest.raises(shardmill.NotReadyError, match=lost.name):
        shardmill.convert(tmp_path / "run", tmp_path / "out", workers=1)


def test_verify_raises_with_its_findings(tmp_path):
    other = shutil.copytree(copy_of(CASE, tmp_path), tmp_path / "other")
    rewrite(
        next(other.glob("*rank_0_*optim*")),
        lambda tree: tree["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data.add_(
            1
        ),
    )
    with pytest.raises(shardmill.VerificationError) as raised:
        shardmill.verify(tmp_path / "run", other, workers=1)
    different = pickle.loads(pickle.dumps(raised.value)).result["different"]
    assert different[0]["absolute"] == pytest.approx(1)
