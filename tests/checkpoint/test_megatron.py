"""Megatron's checkpoints as other writers leave them, and what must be refused."""

import json
import shutil
from argparse import Namespace
from itertools import product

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
from tests.support.synthetic import write_zero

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
    "attention_dropout": 0.0,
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


@pytest.mark.parametrize("is_nested", [False, True])
def test_megatron_bridge(is_nested, step, tmp_path):
    model = {"rotary_base": 500.0, "transformer": CORE_CONFIG} if is_nested else CORE_CONFIG
    rewrite(step / "common.pt", lambda common: [common.pop("args"), common.pop("iteration")])
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    progress = {"step": torch.tensor(3), "consumed_train_samples": torch.tensor(12)}
    torch.save(progress, step / "train_state.pt")
    assert_same_model(step.parent, tmp_path)
    flags = convert(step.parent, tmp_path / "out", format="megatron")["megatron_flags"]
    assert "--rotary-base 500 " in " ".join(flags)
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
    config = config_in(model)
    for change, problem in (
        ({"vocab_size": 48}, "would cut tokens off the run's 50"),
        ({"rope_theta": 1e4}, "rotary_base is 500 in the run and 10000"),
    ):
        (model / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UnsupportedError, match=problem):
            convert(RUN, tmp_path / "out", format="hf", model=str(model))


@pytest.mark.parametrize("stated", [None, 10, 100])
def test_a_vocabulary_size_that_megatron_ignored_cuts_nothing(stated, step, tmp_path):
    changes = {"vocab_size": stated, "tokenizer_type": "HuggingFaceTokenizer"}
    rewrite(step / "common.pt", lambda common: vars(common["args"]).update(changes))
    assert "before padding" in " ".join(convert(step, tmp_path / "out", format="hf")["left_out"])
    assert config_in(tmp_path / "out")["vocab_size"] == 64


def test_groups_whose_members_are_not_known_stay_in_megatron(step, tmp_path):
    def add_group(common):
        groups = common["optimizer"]["optimizer"]["param_groups"]
        groups.append(groups[0] | {"max_lr": 0.5, "lr": 0.5})

    rewrite(step / "common.pt", add_group)
    with pytest.raises(UnsupportedError, match="whose members Megatron does not save"):
        convert(step, tmp_path / "out", format="dcp")
    for format in ("hf", "megatron"):
        convert(step, tmp_path / format, format=format)
        assert verify(step, tmp_path / format)["ok"]


def test_settings_that_megatron_would_change_are_refused(tmp_path):
    convert(RUN, tmp_path / "hf", format="hf")
    convert(RUN, tmp_path / "dcp", format="dcp")
    options = {"format": "megatron", "model": str(tmp_path / "hf")}

    def changed(name, number, **settings):
        tree = load_dcp(tmp_path / "dcp")
        tree["optimizer"]["param_groups"][number].update(settings)
        dcp.save(tree, checkpoint_id=tmp_path / name, no_dist=True)
        return tmp_path / name

    with pytest.raises(UnsupportedError, match="choose it with --lr"):
        convert(changed("rates", 1, lr=0.5), tmp_path / "out", **options)
    coupled = changed("coupled", 0, weight_decay=0.1, decoupled_weight_decay=False)
    with pytest.raises(UnsupportedError, match="would go on as AdamW"):
        convert(coupled, tmp_path / "out", **options)
    flags = convert(tmp_path / "rates", tmp_path / "out", lr=0.25, **options)["megatron_flags"]
    assert "--lr 0.25" in " ".join(flags)


def test_no_flags_are_printed_that_would_build_another_model(step, tmp_path):
    rewrite(step / "common.pt", lambda common: common.pop("args"))
    model = CORE_CONFIG | {"scale_factor": 8.0, "old_context_len": 4096}
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": model}))
    result = convert(step, tmp_path / "out", format="megatron")
    assert "--num-layers" not in result["megatron_flags"]
    assert any("old_context_len" in warning for warning in result["warnings"])


def test_the_flags_of_a_moved_output_load_it_where_it_is(tmp_path):
    convert(RUN, tmp_path / "first", format="megatron")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    result = convert(RUN, moved, format="megatron", if_needed=True)
    assert not result["converted"]
    assert result["megatron_flags"][-2:] == ["--load", str(moved)]


def test_the_loss_scale_stays(step, tmp_path):
    scaler = {"scale": torch.tensor([512.0]), "growth_tracker": 7, "hysteresis_tracker": 2}
    rewrite(step / "common.pt", lambda common: common["optimizer"].update(grad_scaler=scaler))
    convert(step, tmp_path / "out", format="megatron")
    assert load(tmp_path / "out/iter_0000003/common.pt")["optimizer"]["grad_scaler"] == scaler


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


OLD_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_qkv.weight": "self_attention.query_key_value.weight",
    "self_attention.linear_proj.weight": "self_attention.dense.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.weight": "mlp.dense_h_to_4h.weight",
    "mlp.linear_fc2.weight": "mlp.dense_4h_to_h.weight",
}


def write_megatron_deepspeed(folder, saved, has_halves):
    """The same model as a pipeline of numbered modules, on two tensor-parallel ranks."""
    whole = {"1.word_embeddings.weight": saved["embedding.word_embeddings.weight"]}
    for layer, (key, name) in product(range(4), OLD_NAMES.items()):
        whole[f"{layer + 2}.{name}"] = saved[f"decoder.layers.{key}"][layer]
    whole |= {"6.weight": saved["decoder.final_layernorm.weight"]}
    whole |= {"7.lm_head.weight": saved["output_layer.weight"]}
    info = {
        "tp_replicated_parameter_patterns": [".*layernorm", r"6\.weight"],
        "parameter_with_row_parallelism_patterns": [r".*dense(_4h_to_h)?\.weight"],
        "parameter_with_2_sub_params_cat_dim_0": [".*h_to_4h"] * has_halves,
    }
    args = Namespace(
        num_layers=4, hidden_size=16, ffn_hidden_size=24, num_attention_heads=4, vocab_size=50,
        num_key_value_heads=2, max_position_embeddings=32, normalization="rmsnorm", swiglu=True,
        layernorm_epsilon=1e-5, use_rotary_position_embeddings=True, rope_theta=500,
        add_bias_linear=False, untie_embeddings_and_output_weights=True, num_experts=[1],
        attention_dropout=0.0,
    )  # fmt: skip

    def share(name, tensor, rank):
        if "h_to_4h" in name:
            return torch.cat([half.chunk(2)[rank] for half in tensor.chunk(2)])
        is_by_columns = name.endswith(("dense.weight", "4h_to_h.weight"))
        return tensor if tensor.dim() == 1 else tensor.chunk(2, int(is_by_columns))[rank]

    for rank in range(2):
        shares = {name: share(name, tensor, rank).clone() for name, tensor in whole.items()}
        state = {(n, s): t for n, t in shares.items() for s in ("fp32", "exp_avg", "exp_avg_sq")}
        extras = {"args": args, "module": None, "universal_checkpoint_info": info}
        write_zero(folder, state, [list(whole)], 3, 1, mp=(rank, 2), **extras)


def test_megatron_deepspeed_goes_through_the_same_rules(tmp_path):
    convert(RUN, tmp_path / "own", format="safetensors")
    write_megatron_deepspeed(tmp_path / "tag", read_weights(tmp_path / "own"), has_halves=True)
    assert_same_model(tmp_path / "tag", tmp_path)
    write_megatron_deepspeed(tmp_path / "bad", read_weights(tmp_path / "own"), has_halves=False)
    with pytest.raises(UnsupportedError, match="two halves"):
        convert(tmp_path / "bad", tmp_path / "out", format="hf")
