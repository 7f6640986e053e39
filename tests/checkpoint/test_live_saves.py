"""Fresh checkpoints from a live engine, which combine features that the stored ones have apart."""

import json

import pytest

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import (
    assert_same_bits,
    assert_universal_is_true,
    convert,
    read_weights,
    truth_metadata,
    verify,
    weight_truth,
)

SHUFFLED = '--zero {"round_robin_gradients":true,"parameter_alignment":true}'


def assert_converts(checkpoint, folder):
    convert(checkpoint, folder / "universal")
    assert_universal_is_true(folder / "universal", folder)
    for origin in (checkpoint, folder / "universal"):
        convert(origin, folder / "weights", format="safetensors", overwrite=True)
        assert_same_bits(read_weights(folder / "weights"), weight_truth(folder))
    assert verify(checkpoint, folder / "universal")["ok"]


@pytest.mark.parametrize(
    ("options", "dp"),
    [
        (f"--stage 1 --dp 3 --groups 2 --tied --buffers --freeze norm --hidden 9 {SHUFFLED}", 2),
        (f"--model moe --dp 2 --ep 2 --buffers --groups 2 --freeze 2.bias {SHUFFLED}", 4),
        ("--model pipe --stage 1 --pp 3 --dp 1 --tied --buffers --freeze 2.norm --hidden 6", 2),
        ("--model llama --stage 3 --tp 2 --dp 1 --tied --freeze o_proj --vocab 41 --groups 2", 2),
        ('--stage 3 --dp 2 --optimizer muon --hidden 7 --zero {"reduce_scatter":false}', 3),
    ],
)
def test_combined_features(live, options, dp, tmp_path):
    checkpoint = live.save(tmp_path, *options.split(), "--next-steps", 1)
    assert_converts(checkpoint, tmp_path)
    convert(checkpoint, tmp_path / "zero", format="zero", dp=dp)
    result = live.resume(tmp_path, tmp_path / "zero", "--native", "--dp", dp)
    assert (result["wrong"], result["ok"]) == ([], True)


def test_the_universal_loader_finds_a_pipelines_buffers(live, tmp_path):
    options = "--model pipe --stage 1 --pp 2 --dp 1 --buffers --next-steps 0"
    convert(live.save(tmp_path, *options.split()), tmp_path / "universal")
    assert live.resume(tmp_path, tmp_path / "universal", "--pp", 3)["wrong"] == []


def save_stage_0(live, folder, dtype, changes):
    options = json.dumps(truth_metadata("z2-tied-frozen-buffers")["options"] | changes)
    output, succeeded = live.run("stage0", folder, dtype, options)
    assert succeeded, output


def test_stage_0_states_that_could_be_of_other_names_are_refused(live, tmp_path):
    save_stage_0(live, tmp_path, "fp32", {})  # a frozen bias lies among trained ones of its shape
    with pytest.raises(ShardmillError, match="beyond doubt"):
        convert(tmp_path / "checkpoint", tmp_path / "out")
    convert(tmp_path / "checkpoint", tmp_path / "out", format="safetensors")
    assert_same_bits(read_weights(tmp_path / "out"), weight_truth(tmp_path))


@pytest.mark.parametrize(
    ("dtype", "changes"), [("fp32", {"freeze": None}), ("fp16", {"groups": 2})]
)
def test_stage_0(live, dtype, changes, tmp_path):
    save_stage_0(live, tmp_path, dtype, changes)
    assert_converts(tmp_path / "checkpoint", tmp_path)
    convert(tmp_path / "checkpoint", tmp_path / "zero", format="zero", dp=2, stage=2)
    result = live.resume(tmp_path, tmp_path / "zero", "--native", "--dp", 2, "--stage", 2)
    assert (result["wrong"], result["ok"]) == ([], True)
