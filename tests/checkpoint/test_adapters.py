"""peft loads an exported adapter, and transformers a merged model, with the live logits."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import DATA, assert_same_bits, convert, verify
from tests.support.files import read_tree, write_tree
from tests.support.frameworks import load_dcp
from tests.support.models import (
    SIZES,
    TEXT,
    Holder,
    WithValueHead,
    assert_same_logits,
    build,
    llama,
    load,
    save_run,
    tensors_in,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTER = {"format": "safetensors", "trainable_only": True}
MERGE = {"format": "hf", "merge_lora": True}
GPT2 = {"vocab_size": 37, "n_embd": 16, "n_layer": 1, "n_head": 2}


@pytest.fixture
def base(tmp_path):
    """Gives a model as it is loaded from the folder `base`."""

    def base(model=None, kind=transformers.AutoModelForCausalLM, **settings):
        if not (tmp_path / "base").exists():
            (model or llama()).save_pretrained(tmp_path / "base")
        return kind.from_pretrained(str(tmp_path / "base"), **settings)

    return base


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **settings})


def save_with_config(live, run, wrap=lambda model: model, **options):
    save_run(wrap(live), run, **options)
    for name, config in live.peft_config.items():
        config.save_pretrained(run if name == "default" else run / name)


def resized(model):
    model.resize_token_embeddings(40, mean_resizing=False)
    return model


METHODS = {
    "lora": lora(),
    "dora": lora(use_dora=True, rank_pattern={"v_proj": 3}),
    "whole modules": lora(modules_to_save=["norm", "lm_head"]),
    "embeddings": lora(target_modules=["embed_tokens", "lm_head"]),
    "tokens": lora(trainable_token_indices=[2, 3]),
    "biases": lora(bias="all"),
    "adalora": peft.AdaLoraConfig(init_r=4, target_r=2, total_step=3, target_modules=["v_proj"]),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "loha": peft.LoHaConfig(r=2, target_modules=["v_proj"]),
    "lokr": peft.LoKrConfig(r=2, target_modules=["v_proj"]),
}


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_is_the_one_that_peft_saves(method, base, run, out, tmp_path):
    live = peft.get_peft_model(base(llama(attention_bias=True)), copy.deepcopy(METHODS[method]))
    save_with_config(live, run, lambda model: Holder(module=Holder(_orig_mod=model)))
    live.save_pretrained(tmp_path / "theirs")
    convert(run, out, format="hf")
    assert_same_bits(tensors_in(out, "*.safetensors"), tensors_in(tmp_path / "theirs", "*ors"))
    assert_same_logits(peft.PeftModel.from_pretrained(base(), out), live)
    assert verify(run, out)["ok"]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Holder(model=model)])
@pytest.mark.parametrize("way", ["add_adapter", "injection"])
def test_an_adapter_without_pefts_wrapper_loads(way, wrap, base, run, out):
    live = base()
    if way == "add_adapter":
        live.add_adapter(lora())
    else:
        peft.inject_adapter_in_model(lora(base_model_name_or_path=live.name_or_path), live)
    save_with_config(live, run, wrap, exclude_frozen=way == "injection")
    convert(run, out, **ADAPTER)
    assert_same_logits(peft.PeftModel.from_pretrained(base(), out), live)
    convert(run, out, overwrite=True, **MERGE)
    assert_same_logits(load(out), live)


def test_an_adapter_under_a_value_head_keeps_the_head(base, run, out):
    live = WithValueHead(policy := peft.get_peft_model(base(), lora()))
    save_with_config(policy, run, lambda _: live)
    convert(run, out, **ADAPTER)
    assert_same_logits(peft.PeftModel.from_pretrained(base(), out), policy)
    assert_same_bits(tensors_in(out, "value_head.*"), live.v_head.state_dict(prefix="v_head."))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("exclude_frozen", [False, True])
def test_resized_embeddings_stay(is_tied, exclude_frozen, base, run, out):
    live = peft.get_peft_model(resized(base(llama(tie_word_embeddings=is_tied))), lora())
    save_with_config(live, run, exclude_frozen=exclude_frozen)
    if exclude_frozen:  # only peft's own file has them then
        live.save_pretrained(run)
    convert(run, out, **ADAPTER)
    assert_same_logits(peft.PeftModel.from_pretrained(resized(base()), out), live)
    convert(run, out, overwrite=True, **MERGE)
    assert_same_logits(merged := load(out), live)
    assert merged.config.tie_word_embeddings == is_tied


def test_a_resized_head_stays_where_peft_forgets_it(base, run, out):
    live = peft.get_peft_model(resized(base()), lora(target_modules=["embed_tokens"]))
    save_run(live, run)
    live.save_pretrained(run)
    convert(run, out, **ADAPTER)
    assert_same_logits(peft.PeftModel.from_pretrained(resized(base()), out), live)


def test_a_checkpoint_may_hold_just_what_peft_saves(base, run, out, tmp_path):
    config = lora(target_modules=["embed_tokens", "lm_head", "v_proj"], modules_to_save=["norm"])
    train(live := peft.get_peft_model(resized(base()), config))
    live.peft_config["default"].save_pretrained(run)
    torch.save(saved := peft.get_peft_model_state_dict(live), run / "pytorch_model_fsdp.bin")
    convert(run, out, format="hf")
    assert_same_bits(tensors_in(out, "*.safetensors"), saved)
    convert(run, out, overwrite=True, **MERGE)
    assert_same_logits(load(out), live)


@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "loha"])
def test_the_trainers_adapter_under_fsdp_finds_its_moments(method, base, run, out):
    live = peft.get_peft_model(base(), copy.deepcopy(METHODS[method]))
    moments = get_optimizer_state_dict(live, train(live))
    write_tree(run, {"trainer_state.json": b"{}"})
    torch.save(saved := peft.get_peft_model_state_dict(live), run / "pytorch_model_fsdp.bin")
    torch.save(moments, run / "optimizer.bin")
    convert(run, out, format="dcp", bundle=True)
    assert_same_bits(load_dcp(out / "pytorch_model_fsdp_0")["model"], saved)
    torch.testing.assert_close(
        load_dcp(out / "optimizer_0")["optimizer"]["state"], moments["state"], rtol=0, atol=0
    )
    convert(run, out, format="safetensors", overwrite=True)
    assert_same_bits(tensors_in(out, "adapter_model.safetensors"), saved)


def test_each_of_several_adapters_gets_its_own_config(base, run, out):
    live = peft.get_peft_model(base(), lora(init_lora_weights=False))
    live.add_adapter("french", lora(r=3, lora_alpha=64))
    live.set_adapter("french")
    save_with_config(live, run)
    assert convert(run, out, **ADAPTER)["adapters"] == ["default", "french"]
    for name, folder in (("french", out / "french"), ("default", out)):
        live.set_adapter(name)
        assert_same_logits(peft.PeftModel.from_pretrained(base(), folder), live)
    assert verify(run, out)["ok"]
    with pytest.raises(ShardmillError, match="default, french"):
        convert(run, out, overwrite=True, **MERGE)
    shutil.copy(run / "adapter_config.json", run / "french")
    with pytest.raises(ShardmillError, match="another adapter's config"):
        convert(run, out, overwrite=True, **ADAPTER)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PEFT method"),
        (peft.VeraConfig(r=2, target_modules=["v_proj"]), "PEFT method"),
        (METHODS["adalora"], "pruned"),
    ],
)
def test_other_methods_are_refused(config, said, base, run, out):
    live = peft.get_peft_model(base(), copy.deepcopy(config))
    live.peft_config["default"].rank_pattern = {"v_proj.lora_E": [True, False, True, False]}
    save_with_config(live, run)
    with pytest.raises(ShardmillError, match=said):
        convert(run, out, **ADAPTER)


def test_nothing_beside_an_adapter_passes_for_a_whole_model(run, out):
    shutil.copytree(DATA / "trainer-z3-lora/checkpoint-3", run)
    write_tree(run, {"config.json": b"{}", "tokenizer.json": b"{}"})
    assert not convert(run, out, format="safetensors", dtype="bf16", bundle=True)["warnings"]
    names = "adapter_config.json adapter_model.safetensors shardmill.json tokenizer.json"
    assert sorted(read_tree(out)) == names.split()
    (run / "adapter_config.json").unlink()
    with pytest.raises(ShardmillError, match="lora_alpha"):
        convert(run, out, format="hf", overwrite=True)


MERGES = {
    "patterns": (llama, lora(rank_pattern={"v_proj": 3}, alpha_pattern={r"1\.\w+\.q_proj": 5})),
    "rslora": (llama, lora(r=3, use_rslora=True, target_modules="all-linear")),
    "dora": (llama, METHODS["dora"]),
    "embeddings": (llama, METHODS["embeddings"]),
    "whole modules": (lambda: llama(tie_word_embeddings=True), METHODS["whole modules"]),
    "biases": (lambda: llama(attention_bias=True), lora(lora_bias=True, bias="all")),
    "transposed": (
        lambda: build("GPT2LMHeadModel", **GPT2),
        lora(target_modules=["c_attn", "c_proj"]),
    ),
    "experts": (lambda: build("MixtralForCausalLM", **TEXT, num_local_experts=2), lora()),
    "renamed, with a convolution": (
        lambda: build("ViTForImageClassification", **SIZES, image_size=8, patch_size=4),
        lora(target_modules=["q_proj", "projection"], modules_to_save=["classifier"]),
    ),
    "many blocks": (
        lambda: llama(hidden_size=520, intermediate_size=1100, num_hidden_layers=1),
        lora(r=9, target_modules=["up_proj", "down_proj"], use_dora=True),
    ),
}


@pytest.mark.parametrize("case", MERGES)
def test_a_merge_is_that_of_peft(case, base, run, out, tmp_path):
    model, config = MERGES[case][0](), copy.deepcopy(MERGES[case][1])
    live = peft.get_peft_model(base(model, type(model)), config)
    save_with_config(live, run)
    live.save_pretrained(adapter := tmp_path / "adapter")
    live.merge_and_unload().save_pretrained(theirs := tmp_path / "theirs")
    for origin in (run, adapter):
        convert(origin, out, overwrite=True, **MERGE)
        torch.testing.assert_close(tensors_in(out), tensors_in(theirs), rtol=1e-5, atol=1e-6)
        configs = (json.loads((folder / "config.json").read_text()) for folder in (out, theirs))
        assert next(configs) == next(configs)
        assert verify(origin, out)["ok"]


def saved_adapter(model, folder, config=None):
    train(live := peft.get_peft_model(model, config or lora()))
    live.save_pretrained(folder)
    return live


def test_a_merge_into_one_of_two_tied_weights_unties_them(base, run, out):
    config = lora(target_modules=["embed_tokens"])
    live = saved_adapter(base(llama(tie_word_embeddings=True)), run, config)
    convert(run, out, **MERGE)
    assert_same_logits(load(out), live)


def test_a_merge_makes_a_classifier_of_a_language_model(base, run, out):
    kind = transformers.AutoModelForSequenceClassification
    live = saved_adapter(base(kind=kind, num_labels=1), run, lora(task_type="SEQ_CLS"))
    assert convert(run, out, **MERGE)["left_out"] == ["lm_head.weight"]
    assert_same_logits(load(out, kind), live)


def test_a_merge_takes_its_base_from_the_hub_and_keeps_its_type(hub, base, run, out, tmp_path):
    live = saved_adapter(base(llama().bfloat16()), run)
    hub.push("lab/base", read_tree(tmp_path / "base") | {"tokenizer.json": b"old"})
    write_tree(run, {"tokenizer.json": b"new"})
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(ShardmillError, match="give --model"):
        convert(run, out, **MERGE)
    convert(run, out, model="lab/base", **MERGE)
    expected = live.merge_and_unload().state_dict()
    torch.testing.assert_close(tensors_in(out), expected, rtol=2**-7, atol=2**-11)
    assert (out / "tokenizer.json").read_bytes() == b"new"


def test_if_needed_notices_another_scale_or_base(base, run, out, tmp_path):
    saved_adapter(base(), run)

    def converts():
        return convert(run, out, if_needed=True, overwrite=True, **MERGE)["converted"]

    assert converts() and not converts()
    lora(lora_alpha=4, base_model_name_or_path=str(tmp_path / "base")).save_pretrained(run)
    assert converts() and not converts()
    train(model := llama())
    model.save_pretrained(tmp_path / "base")
    assert converts()
    with pytest.raises(ShardmillError, match="holds the base"):
        convert(run, tmp_path / "base", overwrite=True, **MERGE)


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("base/config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("run/adapter_config.json", {"init_lora_weights": "pissa"}, "changed the base"),
        ("run/adapter_config.json", {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ("run/adapter_config.json", {"r": 4}, "another adapter's config"),
        ("run/adapter_config.json", {"alpha_pattern": {"(": 1}}, r"adapter_config\.json"),
    ],
)
def test_a_merge_that_would_be_wrong_is_refused(file, changes, said, base, run, out, tmp_path):
    saved_adapter(base(), run)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    with pytest.raises(ShardmillError, match=said):
        convert(run, out, **MERGE)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_key_value_heads": 4}])
def test_a_merge_into_another_model_is_refused(other, base, run, out, tmp_path):
    saved_adapter(base(), run)
    llama(**other).save_pretrained(tmp_path / "other")
    with pytest.raises(ShardmillError, match=r"model\.layers\.\d\.self_attn"):
        convert(run, out, model=str(tmp_path / "other"), **MERGE)


def test_a_model_beside_an_adapter_is_refused(base, tmp_path, out):
    live = peft.get_peft_model(base(), lora())
    live.save_pretrained(tmp_path / "base")
    with pytest.raises(ShardmillError, match="both a model and an adapter"):
        convert(tmp_path / "base", out, format="hf")
