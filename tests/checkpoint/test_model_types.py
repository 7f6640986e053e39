"""For models of every kind, `--format hf` writes what `save_pretrained` does."""

import json
import subprocess
import sys

import pytest
import torch

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import assert_same_bits, convert, read_universal, verify
from tests.support.models import SIZES, TEXT, build, load, save_run, tensors_in

pytestmark = pytest.mark.slow

EXPERTS = TEXT | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LOCAL_EXPERTS = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2}
LATENT = TEXT | {"num_key_value_heads": 4, "q_lora_rank": 6, "kv_lora_rank": 5, "v_head_dim": 4}
LATENT |= {"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "moe_intermediate_size": 8}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
IMAGES = SIZES | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 37, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
T5 = {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
WAVES = SIZES | {"conv_dim": (4, 4), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "LlamaForSequenceClassification": TEXT,
    "MistralForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT,
    "Qwen3ForCausalLM": TEXT | {"head_dim": 6},
    "GPT2LMHeadModel": {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "GPTNeoXForCausalLM": TEXT,
    "Gemma2ForCausalLM": TEXT | {"head_dim": 4},
    "Phi3ForCausalLM": TEXT,
    "MambaForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "NomicBertModel": TEXT,
    "MixtralForCausalLM": LOCAL_EXPERTS,
    "Qwen3MoeForCausalLM": EXPERTS,
    "Qwen2MoeForCausalLM": EXPERTS | {"shared_expert_intermediate_size": 8},
    "OlmoeForCausalLM": EXPERTS,
    "GptOssForCausalLM": LOCAL_EXPERTS | {"head_dim": 4},
    "DeepseekV3ForCausalLM": LATENT | {"n_group": 1, "topk_group": 1},
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": SEQ2SEQ,
    "MarianMTModel": SEQ2SEQ,
    "ViTForImageClassification": IMAGES,
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    "WhisperForConditionalGeneration": SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 8},
    "Wav2Vec2ForCTC": WAVES,
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGES, "projection_dim": 8},
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": IMAGES | {"model_type": "clip_vision_model"},
    },
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": EXPERTS | {"head_dim": 4, "moe_intermediate_size": 6},
        "vision_config": QWEN_VISION | {"intermediate_size": 8, "out_hidden_size": 16},
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_is_that_of_save_pretrained(name, tmp_path):
    model, run, theirs, ours = build(name, **MODELS[name]), *map(tmp_path.joinpath, "abc")
    trained = save_run(model, run)
    model.save_pretrained(theirs)
    (run / "config.json").write_bytes((theirs / "config.json").read_bytes())
    assert not convert(run, ours, format="hf")["warnings"]
    assert_same_bits(tensors_in(ours), tensors_in(theirs))
    assert (ours / "config.json").read_bytes() == (theirs / "config.json").read_bytes()
    assert verify(run, ours)["ok"]

    convert(theirs, tmp_path / "live", format="universal")
    found = read_universal(tmp_path / "live")
    weights = {key: tensor for key, tensor in trained.items() if key[1] == "fp32"}
    assert_same_bits({key: found[key] for key in weights}, weights)


@pytest.mark.parametrize(
    ("name", "dtype", "flag"),
    [
        ("DeepseekV3ForCausalLM", torch.bfloat16, "bf16"),
        ("T5ForConditionalGeneration", torch.float16, "fp16"),
        ("LlavaForConditionalGeneration", torch.bfloat16, "bf16"),
    ],
)
def test_a_cast_spares_what_transformers_keeps_in_fp32(name, dtype, flag, tmp_path):
    model, run, theirs, ours = build(name, **MODELS[name]), *map(tmp_path.joinpath, "abc")
    save_run(model, run)
    model.save_pretrained(run)
    type(model).from_pretrained(run, dtype=dtype).save_pretrained(theirs)
    convert(run, ours, format="hf", dtype=flag)
    assert_same_bits(tensors_in(ours), tensors_in(theirs))
    assert load(ours, type(model)).dtype == dtype


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "LlamaForSequenceClassification"])
def test_a_config_that_names_no_class_gets_the_one_that_fits(name, tmp_path):
    model = build(name, **MODELS[name])
    model.config.save_pretrained(tmp_path / "run")
    save_run(model, tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "out", format="hf")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [name]


def test_but_not_that_of_its_trunk(tmp_path):
    model = build("LlamaForCausalLM", **TEXT)
    model.config.save_pretrained(tmp_path / "run")
    del model.lm_head
    save_run(model, tmp_path / "run")
    with pytest.raises(ShardmillError, match=r"lacks lm_head\.weight"):
        convert(tmp_path / "run", tmp_path / "out", format="hf")


def test_a_published_model_may_have_the_heads_of_its_pretraining(tmp_path):
    build("BertForPreTraining", **TEXT).save_pretrained(hub := tmp_path / "hub")
    config = hub / "config.json"
    config.write_text(config.read_text().replace("BertForPreTraining", "BertForMaskedLM"))
    assert "bert.pooler.dense.weight" in convert(hub, tmp_path / "out", format="dcp")["left_out"]
    config.write_text(config.read_text().replace('layers": 2', 'layers": 1'))
    with pytest.raises(ShardmillError, match=r"has no bert\.encoder\.layer\.1\."):
        convert(hub, tmp_path / "other", format="dcp")


def test_a_family_with_rules_needs_neither_torch_nor_transformers(tmp_path):
    model = build("MixtralForCausalLM", **LOCAL_EXPERTS)
    model.config.save_pretrained(tmp_path / "run")
    save_run(model, tmp_path / "run")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from shardmill_workers.checkpoint.requests import ConvertRequest\n"
        "from tests.support.jobs import run\n"
        "run(ConvertRequest(source=sys.argv[1], destination=sys.argv[2], format='hf'))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "run", tmp_path / "out"], check=True)
    load(tmp_path / "out")
