"""Runs that real Megatron saves, and outputs that it loads."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from shardmill_workers.errors import UnsupportedError
from tests.support.checkpoints import DATA, assert_same_bits, convert, read_weights, verify

BUCKETS = "--use-distributed-optimizer"
SMALL_BUCKETS = f"{BUCKETS} --overlap-grad-reduce --ddp-bucket-size 1000"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 1"
AS_ENGINE = f"--as-transformer-engine {BUCKETS}"
LEGACY = "--ckpt-format torch"
OLD = "frameworks/megatron-0.13-llama-dp2-tp2"
RUNS = {
    "default": f"--dp 2 --tp 2 {BUCKETS}",
    "virtual": f"--model qwen2 --pp 2 {VIRTUAL} {BUCKETS}",
    "tied-uneven-stages": f"--model qwen3 --pp 2 --decoder-first-pipeline-num-layers 1 {BUCKETS}",
    "bf16": f"--dp 3 --bf16 {SMALL_BUCKETS}",
    "gpt2-engine-order": f"--model gpt2 --tp 2 {AS_ENGINE}",
    "experts-engine-order": f"--model qwen3-moe --dp 2 --ep 2 --pp 2 {AS_ENGINE}",
    "deepseek": f"--model deepseek --dp 2 --ep 2 --pp 2 {VIRTUAL} {BUCKETS}",
    "plain": "--model qwen2 --shape=--kv-channels=6 --tp 2 --bf16",
    "reshardable": f"--tp 2 {BUCKETS} --dist-ckpt-optim-fully-reshardable",
    "legacy": f"--model llama-tied --tp 2 --pp 2 {VIRTUAL} {LEGACY} {SMALL_BUCKETS}",
    "legacy-experts": f"--model mixtral --dp 2 --ep 2 {LEGACY} {BUCKETS}",
    "legacy-plain": f"--model gpt2 --tp 2 --pp 2 --bf16 {LEGACY}",
    "flattened": OLD,
}


def made(live_megatron, options):
    if options == OLD:
        return DATA / OLD
    return live_megatron.made("make_megatron", *options.split(), verb=["save"])


def tolerance(options):
    return "--tolerance", 0.1 if "--bf16" in options else 1e-4


def load(live_megatron, case, *options):
    return live_megatron.answer("RESULT", "make_megatron", "load", case, *options)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_leaves_with_its_optimizer(name, live, live_megatron, tmp_path):
    case, limit = made(live_megatron, RUNS[name]), tolerance(RUNS[name])
    trainer = ("universal", "deepspeed") if "gpt2" in RUNS[name] else ("dcp", "fsdp")
    for format, judge in (("hf", "hf"), trainer):
        convert(case / "checkpoint", output := tmp_path / format, format=format)
        found = live.judge(judge, case, output, "--config", tmp_path / "hf", "--dp", 1, *limit)
        assert found["ok"], found
        assert verify(case / "checkpoint", output)["ok"]


@pytest.mark.parametrize(("name", "stage"), [("virtual", 2), ("deepseek", 3)])
def test_a_run_leaves_for_deepspeed(name, stage, live, live_megatron, tmp_path):
    case = made(live_megatron, RUNS[name])
    convert(case / "checkpoint", tmp_path / "hf", format="hf")
    convert(case / "checkpoint", tmp_path / "run/out", allow_loader_faults=False)
    options = "--config", tmp_path / "hf", "--stage", stage
    found = live.judge("deepspeed", case, tmp_path / "run/out", *options)
    assert found["ok"], found


@pytest.mark.parametrize(
    ("name", "ep", "layout"),
    [
        ("default", None, f"--pp 2 {BUCKETS}"),
        ("bf16", None, f"--tp 2 --bf16 {BUCKETS}"),
        ("legacy", None, "--dp 1"),
        ("flattened", None, f"--pp 2 {BUCKETS}"),
        ("deepseek", 1, f"--pp 2 {BUCKETS}"),
        ("legacy-experts", None, "--dp 2 --ep 2"),
    ],
)
def test_a_run_resumes_at_other_sizes(name, ep, layout, live_megatron, tmp_path):
    case = made(live_megatron, RUNS[name])
    result = convert(case / "checkpoint", tmp_path, format="megatron", ep=ep)
    assert result["left_out"] == ["the RNG state"]
    options = "--checkpoint", tmp_path, *layout.split(), *tolerance(layout)
    found = load(live_megatron, case, *options)
    assert found["ok"], found
    assert found["samples"] > 0
    assert verify(case / "checkpoint", tmp_path)["ok"]


@pytest.mark.parametrize(
    ("saved_by", "ep", "layout"),
    [
        ("--dp 3 --threads 2", None, f"--tp 2 --pp 2 {BUCKETS}"),
        ("--writer verl --dp 3 --model qwen2", None, "--pp 2"),
        ("--dp 2 --replicas 2 --model mixtral --own-metadata", 2, f"--dp 2 {BUCKETS}"),
    ],
)
def test_an_fsdp_run_resumes_by_the_printed_flags(
    saved_by, ep, layout, live, live_megatron, tmp_path
):
    case = live.made("make_fsdp", *saved_by.split())
    options = {"format": "megatron", "model": str(case / "config"), "ep": ep}
    flags = convert(case / "checkpoint", tmp_path, **options)["megatron_flags"]
    found = load(live_megatron, case, *layout.split(), *flags)
    assert found["ok"], found


def test_a_deepspeed_run_resumes_by_the_printed_flags(live, live_megatron, tmp_path):
    case, model = made(live_megatron, RUNS["deepseek"]), tmp_path / "hf"
    convert(case / "checkpoint", model, format="hf")
    convert(case / "checkpoint", tmp_path / "run/universal")
    options = "--config", model, "--save", tmp_path / "zero"
    assert live.judge("deepspeed", case, tmp_path / "run/universal", *options)["ok"]
    result = convert(tmp_path / "zero", tmp_path / "out", format="megatron", model=str(model))
    kept = "--moe-router-load-balancing-type none --moe-router-bias-update-rate 0"
    found = load(live_megatron, case, "--pp", 2, *kept.split(), *result["megatron_flags"])
    assert found["ok"], found
    assert found["samples"] == 24


def assert_gives_its_logits_and_comes_back(folder, live_megatron, tmp_path, *options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    ids = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
    truth = {"input_ids": ids, "logits": model(ids).logits.detach()}
    save_file(truth, tmp_path / "truth.safetensors")
    flags = convert(folder, tmp_path / "megatron", format="megatron")["megatron_flags"]
    in_fp32 = [flag for flag in flags if flag != "--bf16"]
    found = load(live_megatron, tmp_path, "--weights-only", *options, *in_fp32)
    assert found["ok"], found

    convert(tmp_path / "megatron", tmp_path / "back", format="hf")
    assert_same_bits(read_weights(tmp_path / "back"), load_file(folder / "model.safetensors"))
    return json.loads((tmp_path / "back/config.json").read_text())


def test_a_published_model_gives_its_logits_and_comes_back(live_megatron, tmp_path):
    wanted = ["*.json", "model.safetensors", "merges.txt"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    options = "--tolerance", 2e-3, "--no-initialization"
    assert_gives_its_logits_and_comes_back(folder, live_megatron, tmp_path, *options)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "back" / name).read_bytes() == (folder / name).read_bytes()


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FUNCTIONS = {
    "llama": {
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
        "max_position_embeddings": 16384,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
    },
}


@pytest.mark.parametrize("family", FUNCTIONS)
def test_what_changes_the_function_is_translated_both_ways(family, live, live_megatron, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **FUNCTIONS[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "hf")
    assert_gives_its_logits_and_comes_back(tmp_path / "hf", live_megatron, tmp_path)

    (tmp_path / "megatron/release/huggingface/config.json").unlink()
    convert(tmp_path / "megatron", tmp_path / "derived", format="hf")
    found = live.judge("hf", tmp_path, tmp_path / "derived")
    assert found["ok"], found


def test_a_state_that_megatron_scrambled_is_refused(live, live_megatron, tmp_path):
    case = made(live_megatron, f"--dp 3 {SMALL_BUCKETS} --dist-ckpt-optim-fully-reshardable")
    for format in ("megatron", "dcp"):
        with pytest.raises(UnsupportedError, match=r"do not round.*weights alone still export"):
            convert(case / "checkpoint", tmp_path / "out", format=format)
        assert not (tmp_path / "out").exists()
    convert(case / "checkpoint", tmp_path / "out", format="hf")
    assert live.judge("hf", case, tmp_path / "out")["ok"]
