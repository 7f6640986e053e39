"""Each family with rules, between the names that transformers saves and those it has in memory."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardmill_workers.checkpoint.architectures.families import FAMILIES
from shardmill_workers.checkpoint.architectures.model import model_of
from shardmill_workers.errors import UnsupportedError
from tests.support.checkpoints import assert_same_bits, convert, read_weights
from tests.support.frameworks import load_dcp

# No two sizes are equal, so that one cannot pass for another.
DENSE = {
    "vocab_size": 19,
    "hidden_size": 24,
    "intermediate_size": 14,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SPARSE = DENSE | {"moe_intermediate_size": 10, "num_experts_per_tok": 2}
LATENT = SPARSE | {
    "num_key_value_heads": 6,
    "n_routed_experts": 12,
    "n_group": 2,
    "topk_group": 1,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 2,
    "v_head_dim": 9,
    "first_k_dense_replace": 1,
}
GPT2 = {"vocab_size": 19, "n_embd": 24, "n_layer": 2, "n_head": 6, "n_positions": 11}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 1}
BIASED, TIED = {"attention_bias": True}, {"tie_word_embeddings": True}
MODELS = {
    "llama": DENSE,
    "llama biased": DENSE | BIASED | TIED | {"mlp_bias": True, "head_dim": 8},
    "mistral": DENSE | {"head_dim": 8},
    "qwen2": DENSE | TIED,
    "qwen3": DENSE,
    "qwen3 biased": DENSE | BIASED | TIED | {"head_dim": 8},
    "mixtral": DENSE | {"num_local_experts": 11},
    "qwen3_moe": SPARSE | {"num_experts": 11, "mlp_only_layers": [1]},
    "qwen3_moe biased": SPARSE | BIASED | TIED | {"num_experts": 5, "decoder_sparse_step": 2},
    "deepseek_v3": LATENT | {"q_lora_rank": 5, "n_shared_experts": 2},
    "deepseek_v3 lite": LATENT | TIED | {"q_lora_rank": None},
    "gpt2": GPT2,
    "gpt2 untied": GPT2 | {"tie_word_embeddings": False, "n_inner": 14},
}


def save(name, folder, dtype=torch.float32, **options):
    """Return the live model's tensors, all random: norms and biases start alike."""
    config = AutoConfig.for_model(name.split()[0], **MODELS[name])
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.normal_(generator=generator)
    model.save_pretrained(folder, **options)
    return model.state_dict()


def test_every_family_has_a_model_here():
    assert {name.split()[0] for name in MODELS} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_saved_to_live_and_back(name, tmp_path):
    live = save(name, tmp_path / "saved", max_shard_size="20KB")
    # Where the rules do not fit, transformers is asked instead, which would hide a wrong rule.
    model = model_of(json.loads((tmp_path / "saved/config.json").read_text()))
    assert model.shapes == {n: t.shape for n, t in read_weights(tmp_path / "saved").items()}
    assert all(pairing.name in live for pairing in model.pairings("live"))

    convert(tmp_path / "saved", tmp_path / "dcp", format="dcp")
    assert_same_bits(load_dcp(tmp_path / "dcp")["model"], live)
    convert(tmp_path / "dcp", tmp_path / "back", format="hf", model=str(tmp_path / "saved"))
    assert_same_bits(read_weights(tmp_path / "back"), read_weights(tmp_path / "saved"))


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_a_bf16_model_comes_back_in_its_types(name, tmp_path):
    save(name, tmp_path / "saved", torch.bfloat16)
    convert(tmp_path / "saved", tmp_path / "dcp", format="dcp")
    convert(tmp_path / "dcp", tmp_path / "back", format="hf", model=str(tmp_path / "saved"))
    assert_same_bits(read_weights(tmp_path / "back"), read_weights(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_hidden_layers": 2}, "model.layers.2"),
        ({"num_hidden_layers": 4}, "model.layers.3"),
        ({"num_local_experts": 10}, "experts"),
        ({"intermediate_size": 7}, "experts"),
        ({"num_key_value_heads": 3}, "k_proj"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_another_models_config_is_refused(change, named, tmp_path):
    save("mixtral", saved := tmp_path / "saved")
    convert(saved, tmp_path / "dcp", format="dcp")
    config = saved / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UnsupportedError, match=named):
        convert(tmp_path / "dcp", tmp_path / "back", format="hf", model=str(saved))
    assert not read_weights(tmp_path / "back")
