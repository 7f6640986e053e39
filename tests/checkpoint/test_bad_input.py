"""Damage is named and publishes nothing; files that are merely unusual convert."""

import os
import random
import shutil
import struct
import zipfile
from collections import OrderedDict

import pytest
import torch

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import (
    assert_universal_is_true,
    convert,
    copy_of,
    inspect,
    load,
    rewrite,
    source,
    verify,
)
from tests.support.files import read_tree
from tests.support.jobs import shardmill
from tests.support.synthetic import random_state, write_zero

CASE = "z2-plain-dp3"
MODEL = "mp_rank_00_model_states.pt"


def shard(tag, rank):
    return next(tag.glob(f"*zero_pp_rank_{rank}_*optim_states.pt"))


def flip(path, where=-1):
    """Flip one bit in the last and largest tensor of a torch file."""
    with zipfile.ZipFile(path) as archive:
        tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    entry = max(reversed(tensors), key=lambda entry: entry.file_size)
    raw = bytearray(path.read_bytes())
    start = entry.header_offset + 30 + sum(struct.unpack_from("<2H", raw, entry.header_offset + 26))
    raw[start + where % entry.file_size] ^= 1
    path.write_bytes(raw)


def set_step(tree):
    tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1


def shorten(tree):
    state = tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
    state["exp_avg"] = state["exp_avg"][:-9].clone()


DAMAGE = {
    "missing": (lambda path: path.unlink(), "lacks"),
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "cut": (lambda path: os.truncate(path, 9000), "cut short"),
    "flipped": (flip, "CRC"),
    "lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
    "step": (lambda path: rewrite(path, set_step), "disagree on step"),
    "config": (lambda path: rewrite(path, lambda t: t["ds_config"].update(x=1)), "ds_config.x"),
    "size": (lambda path: rewrite(path, shorten), "does not fit"),
    "other rank": (lambda path: shutil.copy(shard(path.parent, 0), path), "another rank"),
}


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named(kind, rank, tmp_path):
    tag, (damage, message) = copy_of(CASE, tmp_path), DAMAGE[kind]
    damage(path := shard(tag, rank))
    before = read_tree(tmp_path)
    with pytest.raises(ShardmillError, match=message) as raised:
        convert(tag, tmp_path / "out")
    assert path.name in str(raised.value)
    assert read_tree(tmp_path) == before
    assert not (tmp_path / "out").exists()
    with pytest.raises(ShardmillError) as raised:
        verify(tag)
    assert path.name in str(raised.value.result)


def test_model_states_of_another_step_are_refused_but_a_restarted_optimizer_is_not(tmp_path):
    tag = copy_of(CASE, tmp_path)
    rewrite(tag / MODEL, lambda tree: tree.update(global_steps=90))
    assert "restarted" in convert(tag, tmp_path / "out")["warnings"][0]
    rewrite(tag / MODEL, lambda tree: tree["module"]["embed.weight"].data.mul_(1.1))
    with pytest.raises(ShardmillError, match=f"{MODEL} is at step 90 but the optimizer at 3"):
        convert(tag, tmp_path / "other")


def test_a_flipped_bit_in_padding_is_seen_too(tmp_path):
    tag = copy_of("z3-dp8-padding", tmp_path)
    flip(shard(tag, 4))
    with pytest.raises(ShardmillError, match=r"rank_4.*CRC"):
        convert(tag, tmp_path / "out")


def test_the_command_fails_with_a_message_and_no_traceback(tmp_path):
    tag = copy_of(CASE, tmp_path)
    flip(tag / MODEL)
    done = shardmill("convert", tag, tmp_path / "out")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"error: {tag / MODEL} is damaged")
    assert shardmill("convert", tag, tmp_path / "out", "--dp", 2).returncode == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist or is empty"),
        (["notes.txt"], "no checkpoint of DeepSpeed, FSDP"),
        (["common.pt", "metadata.json", "__0_0.distcp"], r"lacks \.metadata"),
        ([".metadata", "__0_0.distcp"], r"\.metadata is damaged"),
        ([MODEL, "offloaded_tensors/rank0/0.swp"], "NVMe offload"),
    ],
)
def test_other_folders_are_refused_by_name(files, message, tmp_path):
    for name in files:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("x")
    with pytest.raises(ShardmillError, match=message):
        convert(tmp_path / "in", tmp_path / "out")


def test_an_optimizer_state_that_wraps_its_tensors_is_no_scalar(tmp_path):
    def wrap(tree):
        state = tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
        state["exp_avg"] = [state["exp_avg"], torch.ones(4)]

    tag = copy_of(CASE, tmp_path)
    for rank in range(3):
        rewrite(shard(tag, rank), wrap)
    with pytest.raises(ShardmillError, match=r"'exp_avg' .* wraps its tensors"):
        convert(tag, tmp_path / "out", format="zero", dp=2)
    convert(tag, tmp_path / "out", format="safetensors")


def test_int8_codes_without_their_scales_are_not_exported_as_weights(tmp_path):
    def quantize(tree):
        fragments = tree["frozen_param_fragments"]
        fragments.update((name, part.detach().to(torch.int8)) for name, part in fragments.items())

    tag = copy_of("z3-tied-frozen-buffers", tmp_path)
    for path in tag.glob("*model_states.pt"):
        rewrite(path, quantize)
    with pytest.raises(ShardmillError, match="zero_quantized_nontrainable_weights"):
        convert(tag, tmp_path / "out", format="safetensors")
    convert(tag, tmp_path / "out", format="safetensors", trainable_only=True)


def test_verify_never_compares_an_output_with_itself(tmp_path):
    tag = copy_of(CASE, tmp_path)
    convert(tag.parent, out := tag.parent / "out", format="zero", dp=2, set_latest=True)
    assert verify(tag.parent, out)["source"] == str(tag)
    os.truncate(shard(tag, 0), 5000)
    with pytest.raises(ShardmillError, match="damaged"):
        verify(tag.parent, out)
    with pytest.raises(ShardmillError, match="compared with itself"):
        verify(out, out)


class Command:
    def __init__(self, line):
        self.line = line

    def __reduce__(self):
        return os.system, (self.line,)


def test_a_pickle_runs_nothing(tmp_path):
    tag, witness = copy_of(CASE, tmp_path), tmp_path / "ran"
    rewrite(tag / MODEL, lambda tree: tree.update(client=Command(f"touch {witness}")))
    for format in ("universal", "dcp", "torch"):
        convert(tag, tmp_path / format, format=format)
    assert verify(tag, tmp_path / "universal")["ok"]
    assert not witness.exists()
    assert b"system" in (tmp_path / "universal" / MODEL).read_bytes()


@pytest.mark.parametrize(
    "name", ["../x", "/tmp/x", "a/../../x", "", "optimizer_state.pt", "x" * 300]
)
def test_a_name_chooses_no_path(name, tmp_path):
    tag = write_zero(tmp_path / "tag", random_state({name: (4,)}), [[name]], 2)
    with pytest.raises(ShardmillError, match="cannot name a folder"):
        convert(tag, tmp_path / "deep/er/out")
    assert os.listdir(tmp_path) == ["tag"]


def test_client_state_of_any_kind_carries_over(tmp_path):
    tag, base = copy_of(CASE, tmp_path), torch.arange(12.0)
    plain = {"rng": random.Random(1).getstate(), "set": {1, 2}, "bytes": b"\xff", "big": 1 << 80}
    views = OrderedDict(whole=base, turned=base.view(3, 4).T, none=torch.empty(0, 2))
    rewrite(tag / MODEL, lambda tree: tree.update(plain, views=views))
    for options in ({}, {"format": "zero", "dp": 2}):
        convert(tag, tmp_path / "out", overwrite=True, **options)
        found = load(tmp_path / "out" / MODEL)
        assert {key: found[key] for key in plain} == plain
        assert all(torch.equal(found["views"][key], view) for key, view in views.items())
        assert found["views"]["turned"].data_ptr() == found["views"]["whole"].data_ptr()


@pytest.mark.parametrize("case", ["z2-tied-frozen-buffers", "z3-tied-frozen-buffers"])
@pytest.mark.parametrize("style", ["legacy", "no CRCs", "protocol 4"])
def test_files_saved_in_other_ways_convert(case, style, tmp_path):
    options = {"_use_new_zipfile_serialization": style != "legacy"}
    options |= {"pickle_protocol": 4} if style == "protocol 4" else {}
    tag = copy_of(case, tmp_path)
    torch.serialization.set_crc32_options(style != "no CRCs")
    try:
        for path in tag.iterdir():
            rewrite(path, lambda tree: None, **options)
    finally:
        torch.serialization.set_crc32_options(True)
    convert(tag, tmp_path / "out")
    assert_universal_is_true(tmp_path / "out", case)
    assert verify(tag, tmp_path / "out")["ok"]


def test_stage_3_needs_other_ranks_model_states_only_for_frozen_weights(tmp_path):
    plain, frozen = (copy_of(c, tmp_path / c) for c in ("z3-fp16-dp2", "z3-tied-frozen-buffers"))
    name = f"zero_pp_rank_1_{MODEL}"
    for tag in (plain, frozen):
        (tag / name).unlink()
        assert inspect(tag)["missing_files"] == [name]
    convert(plain, tmp_path / "out")
    assert_universal_is_true(tmp_path / "out", "z3-fp16-dp2")
    with pytest.raises(ShardmillError, match=f"{name}.*frozen"):
        convert(frozen, tmp_path / "other")


def test_verify_reports_every_damaged_file_and_tensor(tmp_path):
    tag = copy_of(CASE, tmp_path)

    def spoil(tree):
        state = tree["optimizer_state_dict"]
        state["single_partition_of_fp32_groups"][0].data[0] = float("inf")
        state["base_optimizer_state"]["state"][0]["exp_avg"][0] = float("nan")

    rewrite(shard(tag, 0), spoil)
    flip(shard(tag, 1), 0)
    flip(tag / MODEL, 0)
    with pytest.raises(ShardmillError) as raised:
        verify(tag)
    result = raised.value.result
    assert [found["file"] for found in result["damaged"]] == [str(shard(tag, 1)), str(tag / MODEL)]
    assert result["non_finite"] == ["embed.weight/exp_avg", "embed.weight/fp32"]

    os.truncate(shard(tag, 2), 100)
    done = shardmill("verify", tag)
    assert done.returncode == 1
    kinds = [line.partition(":")[0] for line in done.stdout.splitlines()]
    assert kinds == ["damaged"] * 3 + ["NaN or infinity"] * 2


@pytest.mark.parametrize("format", ["universal", "safetensors", "torch", "dcp", "zero"])
def test_verify_names_the_tensors_that_differ(format, tmp_path):
    tag = copy_of(CASE, tmp_path)
    convert(tag, tmp_path / "out", format=format, dp=2 if format == "zero" else None)

    def nudge(tree):
        tree["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data[3] += 1e-6

    rewrite(shard(tag, 0), nudge)
    with pytest.raises(ShardmillError, match=r"different: .*embed\.weight") as raised:
        verify(tag, tmp_path / "out")
    assert len(raised.value.result["different"]) == 1


def test_verify_sees_a_damaged_conversion(tmp_path):
    convert(source(CASE), out := tmp_path / "out")
    flip(out / "zero/head.weight/exp_avg.pt")
    with pytest.raises(ShardmillError, match=r"damaged: .*head\.weight/exp_avg\.pt"):
        verify(source(CASE), out)
    (out / "zero/embed.weight/exp_avg.pt").unlink()
    with pytest.raises(ShardmillError, match=r"missing: zero/embed\.weight/exp_avg\.pt"):
        verify(source(CASE), out)


@pytest.mark.parametrize("case", [CASE, "z3-tied-frozen-buffers"])
def test_no_mutation_of_a_file_gives_a_wrong_result_or_a_crash(case, tmp_path):
    tag, generator, refused = copy_of(case, tmp_path), random.Random(case), 0
    convert(tag, tmp_path / "true", format="safetensors")
    expected = (tmp_path / "true/model.safetensors").read_bytes()
    for _ in range(60):
        path = generator.choice(sorted(tag.iterdir()))
        mutated = bytearray(original := path.read_bytes())
        # Mostly in the headers and the directory, which no CRC covers.
        place = generator.choice([generator.randrange(90), -generator.randrange(1, 900)])
        mutated[place] = generator.choice([0, 255, mutated[place] ^ 1 << generator.randrange(8)])
        path.write_bytes(mutated)
        try:
            convert(tag, tmp_path / "out", format="safetensors", overwrite=True)
            assert (tmp_path / "out/model.safetensors").read_bytes() == expected
        except ShardmillError as error:
            assert path.name in str(error)
            refused += 1
        path.write_bytes(original)
    assert refused > 5
