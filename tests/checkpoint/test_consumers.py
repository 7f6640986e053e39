"""transformers, peft and FSDP load the exports, and DeepSpeed's scripts judge the drop-ins."""

import os

import pytest
import torch
from safetensors.torch import load_file

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    convert,
    copy_of,
    load,
    read_weights,
    source,
    truth,
    truth_metadata,
    verify,
)
from tests.support.jobs import shardmill
from tests.support.synthetic import random_state, write_zero

TRAINED = DATA / "trainer-z2/checkpoint-3"
LORA = DATA / "trainer-z3-lora/checkpoint-3"


@pytest.mark.parametrize("format", ["safetensors", "torch"])
@pytest.mark.parametrize("size", [None, "4KB"])
def test_transformers_loads_a_bundle(format, size, tmp_path):
    from transformers import AutoModelForCausalLM

    convert(TRAINED, tmp_path, format=format, max_shard_size=size, bundle=True)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(model.state_dict(), AutoModelForCausalLM.from_pretrained(TRAINED).state_dict())


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_peft_loads_the_adapter(format, tmp_path):
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM

    assert convert(LORA, tmp_path, format=format, trainable_only=True)["adapter"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(TRAINED), tmp_path)
    found = get_peft_model_state_dict(model, save_embedding_layers=False)
    assert_same_bits(found, load_file(LORA / "adapter_model.safetensors"))
    assert verify(LORA, tmp_path)["ok"]


def test_adapter_keys_are_those_that_peft_saves(tmp_path):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM

    targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}
    base = AutoModelForCausalLM.from_pretrained(TRAINED)
    model = get_peft_model(base, LoraConfig(r=2, use_dora=True, **targets), adapter_name="mine")
    shapes = {f"module.{n}": p.shape for n, p in model.named_parameters() if p.requires_grad}
    tag = write_zero(tmp_path / "tag", random_state(shapes), [list(shapes)], 2)
    result = convert(tag, tmp_path / "out", format="safetensors", trainable_only=True)
    saved = get_peft_model_state_dict(model, adapter_name="mine", save_embedding_layers=False)
    assert read_weights(tmp_path / "out", "adapter_model").keys() == saved.keys()
    assert "no adapter_config.json" in result["warnings"][0]


@pytest.mark.parametrize("case", ["z3-subgroups-groups", "gpt2-z3-dp2"])
def test_fsdp_restores_the_model_and_optimizer_on_two_ranks(live, case, tmp_path):
    convert(source(case), tmp_path / "dcp", format="dcp")
    arguments = (DATA / case, tmp_path / "dcp", tmp_path / "loaded.pt")
    output, succeeded = live.run("load_dcp", *arguments, ranks=2)
    assert succeeded, output
    tensors, steps, settings = load(tmp_path / "loaded.pt")
    assert_same_bits(tensors, truth(case))
    assert (steps, settings) == ({3}, truth_metadata(case)["groups"])


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_casts_round_as_torch_does_and_refuse_to_overflow(dtype, name, tmp_path):
    state = random_state({"model.edges": (1 << 17,), "model.tame": (9,), "other": (2,)})
    # Every exponent, with the mantissas at and around each tie.
    tops = torch.arange(1 << 14, dtype=torch.int32) << 18
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x3FFFF], dtype=torch.int32)
    edges = (tops[:, None] | lows).flatten().view(torch.float32).nan_to_num(0, torch.inf)
    state["model.edges", "fp32"] = edges
    tag = write_zero(tmp_path / "tag", state, [["model.edges", "model.tame", "other"]], 3)
    options = {"format": "safetensors", "dtype": name, "strip_prefix": "model"}
    with pytest.raises(ShardmillError, match=r"overflow.*model\.edges;"):
        convert(tag, tmp_path / "out", **options)
    edges[edges.to(dtype).isinf() & edges.isfinite()] = 0
    write_zero(tmp_path / "tag", state, [["model.edges", "model.tame", "other"]], 3)
    convert(tag, tmp_path / "out", **options)
    weights = {key.removeprefix("model."): t for (key, s), t in state.items() if s == "fp32"}
    assert_same_bits(read_weights(tmp_path / "out"), {k: t.to(dtype) for k, t in weights.items()})
    with pytest.raises(ShardmillError, match="no name starts with"):
        convert(tag, tmp_path / "other", format="safetensors", strip_prefix="module.")


def test_an_export_reads_no_optimizer_state(tmp_path):
    tag = write_zero(tmp_path / "tag", random_state({"w": (1000, 1000)}), [["w"]], 2)
    result = convert(tag, tmp_path / "out", format="safetensors")
    assert 4_000_000 < result["stats"]["bytes_read"] < 4_200_000


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ([], {}),
        (["--safe", "--exclude_frozen"], {"safe_serialization": 1, "exclude_frozen_parameters": 1}),
    ],
)
def test_zero_to_fp32_writes_what_the_script_does(flags, keywords, tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    run, theirs = copy_of("z3-tied-frozen-buffers", tmp_path).parent, tmp_path / "theirs"
    convert_zero_checkpoint_to_fp32_state_dict(run, theirs, **keywords)
    (name,) = os.listdir(theirs)
    earlier = shardmill("zero_to_fp32", ".", ".", *flags, "--max_shard_size", "2KB", cwd=run)
    assert earlier.returncode == 0 and name not in os.listdir(run)
    done = shardmill("zero_to_fp32", ".", ".", *flags, cwd=run)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(run)) == ["global_step3", "latest", name]
    assert_same_bits(read_weights(run), read_weights(theirs))


@pytest.mark.parametrize("case", ["z2-plain-dp3", "gpt2-z3-dp2"])
def test_ds_to_universal_writes_what_the_script_does(live, case, tmp_path):
    tag, ours, theirs = source(case) / "global_step3", tmp_path / "a/out", tmp_path / "b/out"
    flags = ["--input_folder", tag, "--inject_missing_state", "--num_extract_workers", 1]
    flags += ["--num_merge_workers", 1, "--output_folder"]
    output, succeeded = live.run("peer_universal", *flags, theirs)
    assert succeeded, output
    convert(source("z2-sgd"), ours)
    (ours / "notes.txt").write_text("mine")
    done = shardmill("ds_to_universal", *flags, ours)
    assert done.returncode == 0, done.stderr
    assert (ours / "notes.txt").exists() and not list(ours.glob("zero/*/momentum_buffer.pt"))
    assert (ours.parent / "latest_universal").read_text() == "out"

    def read(folder):
        saved = {path: load(folder / path.relative_to(theirs)) for path in theirs.glob("zero/*/*")}
        return {path: (v["param"] if isinstance(v, dict) else v) for path, v in saved.items()}

    assert_same_bits(read(ours), read(theirs))
    assert verify(tag, theirs)["ok"]
    convert(theirs, tmp_path / "zero", format="zero", dp=2)
    assert verify(tag, tmp_path / "zero")["ok"]


def test_only_a_mask_may_overflow(tmp_path):
    def export(name):
        extras = {"module": {name: torch.tensor([-1e9, 1.0])}, "buffer_names": [name]}
        tag = write_zero(tmp_path / name, random_state({"w": (6,)}), [["w"]], 2, **extras)
        return convert(tag, tmp_path / "out", format="safetensors", dtype="fp16")

    with pytest.raises(ShardmillError, match=r"overflow.*norm\.running_var"):
        export("norm.running_var")
    assert any("overflow" in warning for warning in export("attn.causal_mask")["warnings"])
