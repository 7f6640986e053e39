"""A published folder loads as the model that was trained, or the job says why it would not."""

import json
import shutil

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import DATA, assert_same_bits, convert, rewrite, source, verify
from tests.support.files import read_tree, write_tree
from tests.support.models import (
    TEXT,
    Holder,
    WithValueHead,
    assert_same_logits,
    build,
    llama,
    load,
    save_run,
    tensors_in,
)

TRAINER = DATA / "trainer-z2/checkpoint-3"
BUNDLE = {"format": "safetensors", "bundle": True}
KINDS = ["LlamaForCausalLM", "GPTNeoXForCausalLM"]
"""One with rules, and one that transformers describes."""


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def saved_model(run, kind=KINDS[0], wrap=lambda model: model, **settings):
    model = build(kind, **TEXT, architectures=[kind], **settings)
    model.config.save_pretrained(run)
    save_run(wrap(model), run)
    return model


def checkpointed(model):
    layers = model.base_model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    return model


WRAPPERS = {
    "compiled": lambda model: Holder(_orig_mod=model),
    "checkpointed": checkpointed,
    "all": lambda model: Holder(module=Holder(model=Holder(_orig_mod=checkpointed(model)))),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_come_off(kind, wrapper, run, out):
    model = saved_model(run, kind, WRAPPERS[wrapper], tie_word_embeddings=True)
    convert(run, out, **BUNDLE)
    assert_same_logits(load(out), model)
    assert verify(run, out)["ok"]


def test_a_value_head_gets_a_file_of_its_own(run, out):
    live = WithValueHead(llama())
    live.pretrained_model.config.save_pretrained(run)
    save_run(live, run)
    assert "value_head.safetensors" in convert(run, out, format="hf")["warnings"][0]
    assert_same_logits(load(out), live.pretrained_model)
    assert_same_bits(tensors_in(out, "value_head.*"), live.v_head.state_dict(prefix="v_head."))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_real_engine_exports_each_weight_once_from_its_master(live, stage, tmp_path, out):
    output, succeeded = live.run("wrapped", tmp_path, stage)
    assert succeeded, output
    masters = tensors_in(tmp_path, "masters.safetensors")
    result = convert(tmp_path / "run", out, format="safetensors")
    assert not result["warnings"]
    assert_same_bits(tensors_in(out), masters)
    convert(tmp_path / "run", tmp_path / "hf", format="hf")
    assert_same_bits(tensors_in(tmp_path / "hf"), tensors_in(tmp_path / "saved"))
    convert(tmp_path / "run", tmp_path / "zero", format="zero", dp=1, stage=4 - stage)
    modules = (next(tmp_path.glob(f"{folder}/*model_states.pt")) for folder in ("run/*", "zero"))
    before, after = (torch.load(file, weights_only=False)["module"] for file in modules)
    assert before.keys() == after.keys()


@pytest.mark.parametrize("other", ["LlamaForSequenceClassification", "BertModel"])
def test_two_models_in_one_engine_need_a_choice(other, run, out):
    model = saved_model(run, wrap=lambda model: Holder(policy=model, value=build(other, **TEXT)))
    with pytest.raises(ShardmillError, match=r"under policy\., value\..*--strip-prefix"):
        convert(run, out, format="hf")
    assert convert(run, out, format="hf", strip_prefix="policy")["left_out"] == ["value.*"]
    assert_same_logits(load(out), model)


def test_two_engines_in_one_folder_need_a_choice(run, out):
    for name in ("pytorch_model", "pytorch_model_1"):
        shutil.copytree(source("z2-plain-dp3") / "global_step3", run / name)
    write_tree(run, {"latest": b"pytorch_model_1", "random_states_0.pkl": b"\x80\x02}."})
    with pytest.raises(ShardmillError, match="pytorch_model, pytorch_model_1"):
        convert(run, out, format="safetensors")
    with pytest.raises(ShardmillError, match="also holds pytorch_model_1"):
        convert(run, out, format="zero", dp=2, tag="pytorch_model", bundle=True)
    convert(run, out, format="safetensors", tag="pytorch_model")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 3}, r"lacks \w+\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"\w+\.layers\.1\."),
        ({"vocab_size": 40}, r"is \[37, 16\] instead of \[40, 16\]"),
        ({"num_hidden_layers": 10**9}, "over"),
    ],
)
def test_a_config_of_another_model_is_refused(kind, changes, said, run, out):
    saved_model(run, kind)
    edit_config(run, **changes)
    with pytest.raises(ShardmillError, match=said):
        convert(run, out, format="hf")
    assert not out.exists()


def test_the_type_is_the_models_own_and_the_config_says_so(run, out, tmp_path):
    model = saved_model(run, wrap=lambda model: model.bfloat16())
    edit_config(run, torch_dtype="float16")
    cases = [({"format": "hf"}, torch.bfloat16), (BUNDLE, torch.float32)]
    for options, dtype in [*cases, (BUNDLE | {"dtype": "bf16"}, torch.bfloat16)]:
        convert(run, out, overwrite=True, **options)
        assert_same_bits(tensors_in(out), {n: t.to(dtype) for n, t in model.state_dict().items()})
        assert load(out).dtype == dtype


def test_the_config_and_tokenizer_may_come_from_a_folder_or_the_hub(hub, run, out, tmp_path):
    save_run(model := llama(architectures=[KINDS[0]], dtype="float32"), run)
    with pytest.raises(ShardmillError, match="--model"):
        convert(run, out, format="hf")
    wanted = {"config.json": model.config.to_json_string().encode(), "tokenizer.json": b"{}"}
    wanted |= {"additional_chat_templates/tools.jinja": b"{{ b }}", "LICENSE": b"free"}
    unwanted = {"README.md": b"another", "model.safetensors": b"old", "onnx/model.onnx": b"old"}
    write_tree(tmp_path / "base", wanted | unwanted)
    hub.push("lab/base", wanted | unwanted)
    for base in (str(tmp_path / "base"), "lab/base"):
        convert(run, out, format="hf", model=base, overwrite=True)
        found = read_tree(out)
        assert found.keys() - wanted.keys() == {"model.safetensors", "shardmill.json"}
        assert {name: found[name] for name in wanted} == wanted
        assert_same_logits(load(out), model)


def test_a_model_with_its_own_code_keeps_its_names_and_is_not_run(run, out, tmp_path):
    model = saved_model(run, wrap=WRAPPERS["compiled"])
    code = {"modeling_own.py": b"from .rotary import Own\n", "rotary.py": b"raise SystemExit\n"}
    write_tree(run, code)
    own = {"model_type": "own", "architectures": ["Own"]}
    edit_config(run, auto_map={"AutoModelForCausalLM": "modeling_own.Own"}, **own)
    assert "code of its own" in convert(run, out, format="hf")["warnings"][0]
    assert_same_bits(tensors_in(out), model.state_dict())
    assert code.items() <= read_tree(out).items()


@pytest.mark.parametrize("changes", [{}, {"model_type": "own", "auto_map": {"AutoModel": "a.Own"}}])
def test_an_unknown_class_is_not_published_under_a_wrapper(changes, run, out):
    model = saved_model(run, wrap=WRAPPERS["all"], tie_word_embeddings=not changes)
    edit_config(run, architectures=["Own"], **changes)
    with pytest.raises(ShardmillError, match=r"--strip-prefix module\.model\.,"):
        convert(run, out, format="hf")
    convert(run, out, format="hf", strip_prefix="module.model.")
    edit_config(out, model_type="llama", auto_map={})
    assert_same_logits(load(out), model)


def test_a_bundle_without_a_config_warns_and_must_still_be_whole(run, out):
    save_run(model := llama(), run)
    assert "no config.json" in convert(run, out, **BUNDLE)["warnings"][0]
    model.lm_head.requires_grad_(False)
    save_run(model, run, exclude_frozen=True)
    with pytest.raises(ShardmillError, match="without its frozen parameters"):
        convert(run, out, overwrite=True, **BUNDLE)


def test_a_model_bundle_leaves_out_only_what_is_known_to_be_unwanted(run):
    shutil.copytree(TRAINER, run)
    names = "normalizer.json source.spm chat_template.jinja additional_chat_templates/tools.jinja"
    names += " modules.json 1_Pooling/config.json 2_Dense/model.safetensors"
    unwanted = "runs/a/events.out.1 .env train.log data.jsonl checkpoint-1/config.json"
    write_tree(run, {name: name.encode() for name in f"{names} {unwanted}".split()})
    for _ in range(2):
        convert(run, out := run / "release", overwrite=True, **BUNDLE)
    usual = {"config.json", "generation_config.json", "model.safetensors", "shardmill.json"}
    assert read_tree(out).keys() == usual | set(names.split())


def test_a_resumable_bundle_has_the_averaged_weights_but_no_other_step(run, out):
    shutil.copytree(source("z2-plain-dp3"), run)
    shutil.copytree(run / "global_step3", run / "best")
    averaged = {"ema/config.json": b"{}", "ema/diffusion_pytorch_model.safetensors": b"weights"}
    write_tree(run, averaged | {"wandb/run.log": b"log"})
    convert(run, out, format="zero", dp=2, bundle=True)
    assert averaged.items() <= read_tree(out).items()
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"ema", "global_step3"}


def test_a_half_saved_trainer_folder_is_not_published(tmp_path, out):
    shutil.copytree(TRAINER, run := tmp_path / "checkpoint-3")
    (run / "trainer_state.json").unlink()
    with pytest.raises(ShardmillError, match=r"trainer_state\.json"):
        convert(run, out, format="hf")


QUANTIZED = {
    "nf4": {
        "weight": torch.arange(256, dtype=torch.uint8).view(torch.bfloat16),
        "weight.absmax": torch.linspace(0.1, 0.9, 4),
        "weight.quant_state.bitsandbytes__nf4": torch.ones(9, dtype=torch.uint8),
    },
    "fp8": {
        "weight": torch.ones(16, 16).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.full((1, 1), 0.1234567),
    },
    "gptq": {"qweight": torch.ones(2, 16, dtype=torch.int32), "scales": torch.ones(1, 16).half()},
}


@pytest.mark.parametrize("method", QUANTIZED)
def test_quantized_layers_keep_their_bytes(method, run, out):
    model, layer = llama(), "model.layers.0.self_attn.q_proj"
    model.get_submodule(layer).weight = None
    model.config.save_pretrained(run)
    save_run(model, run)
    packed = {f"{layer}.{name}": tensor for name, tensor in QUANTIZED[method].items()}
    rewrite(next(run.glob("*/*model_states.pt")), lambda tree: tree["module"].update(packed))
    with pytest.raises(ShardmillError, match="no quantization_config"):
        convert(run, out, format="hf")
    edit_config(run, quantization_config={"quant_method": method})
    for options in ({"format": "safetensors"}, {"format": "hf", "dtype": "bf16"}, BUNDLE):
        convert(run, out, overwrite=True, **options)
        found = tensors_in(out)
        assert_same_bits({name: found[name] for name in packed}, packed)
        assert (found["lm_head.weight"].dtype == torch.bfloat16) == ("dtype" in options)
    edit_config(run, num_hidden_layers=3)
    with pytest.raises(ShardmillError, match=r"lacks model\.layers\.2"):
        convert(run, out, format="hf", overwrite=True)
