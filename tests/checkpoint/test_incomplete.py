"""Checkpoints that lack a part, or record little, and must not give a quietly wrong output."""

import shutil

import pytest
import torch

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import (
    assert_same_bits,
    convert,
    copy_of,
    inspect,
    load,
    read_weights,
    rewrite,
    source,
    verify,
    weight_truth,
)
from tests.support.synthetic import random_state, write_zero

MODEL = "mp_rank_00_model_states.pt"


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("moe-z2-ep2", "layer_*"),
        ("moe-z2-ep2", "layer_0_expert_3*"),
        ("pp2-dp2-tied", "layer_00*"),
        ("pp2-dp2-tied", "layer_02*"),
        ("pp2-dp2-tied", "layer_*"),
    ],
)
def test_lost_layer_and_expert_files_are_seen(case, lost, tmp_path):
    tag = copy_of(case, tmp_path)
    for path in tag.glob(lost):
        path.unlink()
    assert not inspect(tag)["complete"]
    with pytest.raises(ShardmillError, match="missing: layer_"):
        verify(tag)
    with pytest.raises(ShardmillError, match="layer"):
        convert(tag, tmp_path / "out", format="zero", dp=2)


@pytest.mark.parametrize("case", ["moe-z2-ep2", "llama-z2-tp2-frozen"])
def test_a_bare_output_is_a_source_too(case, tmp_path):
    convert(source(case), tmp_path / "bare", bare=True)
    convert(tmp_path / "bare", tmp_path / "out", format="safetensors")
    assert_same_bits(read_weights(tmp_path / "out"), weight_truth(case))


def test_a_universal_source_that_lost_a_frozen_weight_is_refused(tmp_path):
    convert(source("z3-tied-frozen-buffers"), tmp_path / "universal")
    shutil.rmtree(tmp_path / "universal/zero/blocks.0.mlp.2.bias")
    with pytest.raises(ShardmillError, match=r"lacks zero/blocks\.0\.mlp\.2\.bias"):
        convert(tmp_path / "universal", tmp_path / "out", format="safetensors")


def test_a_shard_of_another_save_is_seen_without_a_step(tmp_path):
    tag = copy_of("z2-sgd", tmp_path)
    path = next(tag.glob("*rank_1_*optim_states.pt"))
    weights = "single_partition_of_fp32_groups"
    rewrite(path, lambda tree: tree["optimizer_state_dict"][weights][0].data.mul_(1.05))
    with pytest.raises(ShardmillError, match=f"not those in {path.name}"):
        convert(tag, tmp_path / "out")


def test_a_setting_written_as_a_word_is_read_as_deepspeed_reads_it(tmp_path):
    tag = copy_of("z2-plain-dp3", tmp_path)
    for path in tag.iterdir():
        rewrite(
            path,
            lambda t: t["ds_config"]["zero_optimization"].update(round_robin_gradients="false"),
        )
    convert(tag, tmp_path / "out", format="zero", dp=2)
    before, after = (load(folder / MODEL)["param_shapes"][0] for folder in (tag, tmp_path / "out"))
    assert list(after) == list(before)


def test_an_adapter_keeps_its_frozen_half(tmp_path):
    a, b, base = (f"base_model.model.q.{n}.weight" for n in ("lora_A.x", "lora_B.x", "base_layer"))
    frozen = {a: torch.ones(2, 4), base: torch.ones(4, 4)}
    shapes = {name: tensor.shape for name, tensor in frozen.items()}
    states = {"frozen_param_shapes": shapes, "frozen_param_fragments": frozen}
    tag = write_zero(tmp_path / "tag", random_state({b: (4, 2)}), [[b]], 2, **states)
    convert(tag, tmp_path / "out", format="safetensors", trainable_only=True)
    assert sorted(read_weights(tmp_path / "out", "adapter")) == [
        n.replace(".x", "") for n in (a, b)
    ]


def test_if_needed_leads_to_the_chosen_step_whatever_latest_says(tmp_path):
    run = copy_of("z2-plain-dp3", tmp_path).parent
    (run / "global_step9").mkdir()
    (run / "latest").write_text("global_step9")
    options = {"format": "zero", "tag": "newest-complete", "if_needed": True, "overwrite": True}
    for dp in (3, 2):
        assert convert(run, run / "dp", dp=dp, bundle=True, **options)["folder"] == str(run / "dp")
    shutil.rmtree(run / "dp")
    assert not convert(run, run / "dp", dp=3, set_latest=True, **options)["converted"]
    assert (run / "latest").read_text() == "global_step3"
