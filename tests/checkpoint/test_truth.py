"""Every real checkpoint, in every format, against what the live engine held."""

import json
import zipfile

import pytest
import torch

from shardmill_workers.errors import UnsupportedError
from tests.support.checkpoints import (
    CASES,
    assert_same_bits,
    assert_universal_is_true,
    convert,
    load,
    read_weights,
    source,
    truth_metadata,
    verify,
    weight_truth,
)

pytestmark = pytest.mark.parametrize("case", CASES)


def test_universal(case, tmp_path):
    convert(source(case), tmp_path / "out")
    assert_universal_is_true(tmp_path / "out", case)
    assert (tmp_path / "latest_universal").read_text() == "out"
    for path in (tmp_path / "out").rglob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
    if case != "z2-elastic":  # it records no settings
        groups = load(tmp_path / "out/zero/optimizer_state.pt")["param_groups"]
        assert [[g["lr"], g["weight_decay"]] for g in groups] == truth_metadata(case)["groups"]
    assert verify(source(case), tmp_path / "out")["ok"]

    convert(tmp_path / "out", tmp_path / "weights", format="safetensors")
    assert_same_bits(read_weights(tmp_path / "weights"), weight_truth(case))


def test_safetensors_in_small_shards(case, tmp_path):
    convert(source(case), tmp_path, format="safetensors", max_shard_size="8B")
    expected = weight_truth(case)
    assert_same_bits(read_weights(tmp_path), expected)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == expected.keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in expected.values())
    assert len(set(index["weight_map"].values())) > 1
    assert verify(source(case), tmp_path)["ok"]


def test_torch_file_in_bf16(case, tmp_path):
    convert(source(case), tmp_path, format="torch", dtype="bf16")
    expected = {
        name: tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
        for name, tensor in weight_truth(case).items()
    }
    found = read_weights(tmp_path)
    for alias, stored in truth_metadata(case)["aliases"].items():
        assert found.pop(alias).data_ptr() == found[stored].data_ptr()
    assert_same_bits(found, expected)
    assert verify(source(case), tmp_path)["ok"]


def test_dcp_holds_the_source(case, tmp_path):
    convert(source(case), tmp_path, format="dcp")
    assert verify(source(case), tmp_path)["ok"]


def test_reshard_keeps_every_value(case, tmp_path):
    options = truth_metadata(case)["options"]
    dp, stage = 6 if options["ep"] > 1 else 7, 2 if options["stage"] == 3 else 3
    try:
        convert(source(case), tmp_path / "zero", format="zero", dp=dp, stage=stage)
    except UnsupportedError:
        assert options["model"] in ("pipe", "moe", "mixtral") or case == "z2-elastic"
        convert(source(case), tmp_path / "zero", format="zero", dp=dp)
    assert verify(source(case), tmp_path / "zero")["ok"]
    convert(tmp_path, tmp_path / "out")
    assert_universal_is_true(tmp_path / "out", case)
