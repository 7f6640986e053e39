"""Sound DeepSpeed checkpoints that look as if they were not."""

import shutil

import pytest

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    assert_universal_is_true,
    convert,
    copy_of,
    inspect,
    load,
    read_weights,
    rewrite,
    source,
    verify,
)

MODEL_STATES = "mp_rank_00_model_states.pt"


def warnings_of(origin, out):
    return convert(origin, out, format="safetensors", overwrite=True)["warnings"]


@pytest.mark.parametrize(("version", "is_sound"), [("0.12.6", True), ("0.13.2", False)])
def test_old_releases_step_once_at_the_start(version, is_sound, tmp_path):
    def step_once_more(tree):
        tree["ds_version"] = version
        saved = tree.get("optimizer_state_dict")
        for state in saved["base_optimizer_state"]["state"].values() if saved else ():
            state["step"] += 1

    for file in (tag := copy_of("z2-plain-dp3", tmp_path)).iterdir():
        rewrite(file, step_once_more)
    assert is_sound != any("one save" in said for said in warnings_of(tag, tmp_path / "out"))


def test_so_does_stage_0_in_bf16(live, tmp_path):
    output, succeeded = live.run("wrapped", tmp_path, 0)
    assert succeeded, output
    assert not any("one save" in said for said in warnings_of(tmp_path / "run", tmp_path / "out"))


def test_a_save_from_before_frozen_parameters_were_listed_lacks_none(tmp_path):
    keys = ("frozen_param_shapes", "frozen_param_fragments", "shared_params")
    tag = copy_of("z2-plain-dp3", tmp_path)
    rewrite(tag / MODEL_STATES, lambda tree: [tree.pop(key) for key in keys])
    assert not warnings_of(tag, tmp_path / "out")


def test_a_tied_head_is_not_said_to_be_lost(tmp_path):
    assert not warnings_of(DATA / "trainer-z3-lora/checkpoint-3", tmp_path / "out")


def test_16_bit_weights_outlive_the_optimizer_shards(tmp_path):
    for shard in (tag := copy_of("z2-plain-dp3", tmp_path)).glob("*optim_states.pt"):
        shard.unlink()
    convert(tag, out := tmp_path / "out", format="safetensors", dtype="bf16")
    assert_same_bits(read_weights(out), load(tag / MODEL_STATES)["module"])
    assert verify(tag, out)["ok"]
    with pytest.raises(ShardmillError, match=r"lacks bf16_zero_pp_rank_0.*--dtype bf16"):
        convert(tag, tmp_path / "wide", format="safetensors")
    with pytest.raises(ShardmillError, match="lacks bf16_zero_pp_rank_0"):
        convert(tag, tmp_path / "universal")


@pytest.mark.parametrize("case", ["z2-dp8-padding", "z3-tied-frozen-buffers"])
def test_ulysses_puts_its_own_rank_in_the_names(case, tmp_path):
    shutil.copytree(source(case) / "global_step3", tag := tmp_path / "global_step3")
    for file in list(tag.glob("*pp_rank_[1357]_*")):
        rewrite(file.rename(str(file).replace("mp_rank_00", "mp_rank_01")), lambda _: None)
    assert inspect(tag)["tp"] == 1
    convert(tag, tmp_path / "out")
    assert_universal_is_true(tmp_path / "out", case)
    if case.startswith("z2"):
        next(tag.glob("*pp_rank_3_*")).unlink()
        with pytest.raises(ShardmillError, match=r"lacks \w*rank_3_mp_rank_01_optim\S+ \(.*\);"):
            convert(tag, tmp_path / "other")


def test_the_fast_writers_pieces_are_refused_by_name(tmp_path):
    tag = copy_of("z2-plain-dp3", tmp_path)
    (tag / MODEL_STATES).rename(tag / f"{MODEL_STATES}-0.2")
    with pytest.raises(ShardmillError, match=r"model_states\.pt-0\.2.*fast writer"):
        convert(tag.parent, tmp_path / "out")
