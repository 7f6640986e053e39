"""Megatron's checkpoints as other writers leave them, and what must be refused."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml

from shardmill_workers.checkpoint.architectures.megatron_arguments import normalized
from shardmill_workers.checkpoint.architectures.megatron_config import config_of
from shardmill_workers.errors import DamagedFileError, NotReadyError, UnsupportedError
from tests.support.checkpoints import (
    DATA,
    assert_same_bits,
    convert,
    inspect,
    load,
    read_weights,
    rewrite,
    verify,
)
from tests.support.files import read_tree, upload
from tests.support.frameworks import dcp_tensors, load_dcp

RUN = DATA / "frameworks/megatron-0.13-llama-dp2-tp2/checkpoint"
CORE_CONFIG = {
    "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
    "num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4,
    "num_query_groups": 2, "kv_channels": None, "seq_length": 32, "vocab_size": 50,
    "normalization": "RMSNorm", "layernorm_epsilon": 1e-5, "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "position_embedding_type": "rope", "rotary_base": 500, "num_moe_experts": None,
    "share_embeddings_and_output_weights": False, "tensor_model_parallel_size": 2,
}  # fmt: skip


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run") / "iter_0000003"


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_model(source, tmp_path):
    for origin, name in ((RUN, "expected"), (source, "found")):
        convert(origin, tmp_path / name, format="hf")
    assert_same_bits(read_weights(tmp_path / "found"), read_weights(tmp_path / "expected"))
    assert config_in(tmp_path / "found") == config_in(tmp_path / "expected")


def test_inspect():
    found = inspect(RUN)
    facts = [found[key] for key in ("framework", "layout", "step", "dp", "tp", "pp")]
    assert facts == ["megatron", "torch_dist", 3, 2, 2, 1]
    assert found["optimizer"]["states"] == ["exp_avg", "exp_avg_sq"]
    assert verify(RUN)["ok"]


def test_megatron_bridge(step, tmp_path):
    rewrite(step / "common.pt", lambda common: [common.pop("args"), common.pop("iteration")])
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": CORE_CONFIG}))
    progress = {"step": torch.tensor(3), "consumed_train_samples": torch.tensor(12)}
    torch.save(progress, step / "train_state.pt")
    assert_same_model(step.parent, tmp_path)
    convert(step.parent, tmp_path / "out", format="megatron")
    common = load(tmp_path / "out/iter_0000003/common.pt")
    assert (common["iteration"], common["args"].consumed_train_samples) == (3, 12)
    assert common["args"].num_layers == 4


def test_nemo(tmp_path):
    convert(RUN, tmp_path / "own", format="safetensors")
    tensors = {f"module.{name}": t for name, t in read_weights(tmp_path / "own").items()}
    dcp.save(tensors, checkpoint_id=(weights := tmp_path / "nemo/weights"), no_dist=True)
    shutil.copy(RUN / "iter_0000003/metadata.json", weights)
    torch.save({}, weights / "common.pt")
    with pytest.raises(UnsupportedError, match="--model"):
        convert(weights.parent, tmp_path / "out", format="hf")
    (tmp_path / "nemo/context").mkdir()
    (tmp_path / "nemo/context/model.yaml").write_text(yaml.safe_dump({"config": CORE_CONFIG}))
    assert_same_model(weights.parent, tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "flag"),
    [
        ("rotary_interleaved", True, "--rotary-interleaved"),
        ("rotary_percent", 0.5, "--rotary-percent 0.5"),
        ("layernorm_zero_centered_gamma", True, "--apply-layernorm-1p"),
        ("squared_relu", True, "--squared-relu"),
        ("position_embedding_type", "none", "--position-embedding-type none"),
        ("window_size", (4, 4), "--window-size 4,4"),
    ],
)
def test_a_function_that_transformers_lacks_is_refused(key, value, flag, step, tmp_path):
    rewrite(step / "common.pt", lambda common: setattr(common["args"], key, value))
    with pytest.raises(UnsupportedError, match=flag):
        convert(step, tmp_path / "out", format="hf")
    assert flag in " ".join(convert(step, tmp_path / "out", format="megatron")["megatron_flags"])
    assert convert(step, tmp_path / "own", format="safetensors")["tensors"] == 9


@pytest.mark.parametrize(
    "router",
    [
        {"moe_router_pre_softmax": True},
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_topk_scaling_factor": 2.0},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_router_group_topk": 1, "moe_router_num_groups": 2},
    ],
)
def test_a_router_that_mixtral_lacks_is_refused(router):
    mixtral = CORE_CONFIG | {"num_moe_experts": 4}
    assert config_of(normalized(mixtral))["model_type"] == "mixtral"
    with pytest.raises(UnsupportedError, match=next(iter(router)).replace("_", "-")):
        config_of(normalized(mixtral | router))


def test_a_given_config_must_agree_with_the_run(tmp_path):
    convert(RUN, model := tmp_path / "model", format="hf")
    (model / "config.json").write_text(json.dumps(config_in(model) | {"vocab_size": 48}))
    convert(RUN, tmp_path / "cut", format="hf", model=str(model))
    assert len(read_weights(tmp_path / "cut")["lm_head.weight"]) == 48
    (model / "config.json").write_text(json.dumps(config_in(model) | {"rope_theta": 1e4}))
    with pytest.raises(UnsupportedError, match="rotary_base is 500 in the run and 10000"):
        convert(RUN, tmp_path / "out", format="hf", model=str(model))


def test_a_model_that_megatron_cannot_build_is_refused(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    yarn = {"rope_type": "yarn", "factor": 4.0}
    config = transformers.LlamaConfig(**sizes, intermediate_size=8, rope_scaling=yarn)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "hf")
    with pytest.raises(UnsupportedError, match="yarn"):
        convert(tmp_path / "hf", tmp_path / "out", format="megatron")


def test_the_new_runs_rates(tmp_path):
    flags = convert(RUN, tmp_path, format="megatron", lr=0.5, min_lr=0.25)["megatron_flags"]
    assert "--lr 0.5 --min-lr 0.25" in " ".join(flags)
    assert "--override-opt-param-scheduler" in flags
    groups = load(tmp_path / "iter_0000003/common.pt")["optimizer"]["param_groups"]
    assert [(g["max_lr"], g["min_lr"], g["step"]) for g in groups] == [(0.5, 0.25, 3)] * 2
    with pytest.raises(UnsupportedError, match="--ep 2"):
        convert(RUN, tmp_path / "experts", format="megatron", ep=2)


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "common.pt", "metadata.json"])
def test_a_missing_file_is_named_and_its_step_skipped(name, step, tmp_path):
    (shutil.copytree(step, newer := step.with_name("iter_0000006")) / name).unlink()
    with pytest.raises(NotReadyError, match=name):
        convert(newer, tmp_path / "out", format="hf")
    assert inspect(newer)["missing_files"] == [name]
    assert convert(step.parent, tmp_path / "out", format="hf", tag="newest-complete")["step"] == 3


def test_a_damaged_file_is_named(step, tmp_path):
    convert(step, tmp_path / "own", format="safetensors")
    row = read_weights(tmp_path / "own")["output_layer.weight"][0].numpy().tobytes()
    victim = next(file for file in sorted(step.glob("*.distcp")) if row in file.read_bytes())
    victim.write_bytes(victim.read_bytes().replace(row, row[::-1]))
    with pytest.raises(DamagedFileError, match=victim.name):
        convert(step, tmp_path / "out", format="megatron")


def test_from_and_to_a_blob_store(s3_url, tmp_path):
    upload(RUN, f"{s3_url}/run")
    convert(f"{s3_url}/run", f"{s3_url}/out", format="megatron")
    assert read_tree(f"{s3_url}/out")["latest_checkpointed_iteration.txt"] == b"3"
    for origin, name in ((RUN, "expected"), (f"{s3_url}/out", "found")):
        convert(origin, tmp_path / name, format="dcp")
    assert_same_bits(*(dcp_tensors(load_dcp(tmp_path / name)) for name in ("found", "expected")))
