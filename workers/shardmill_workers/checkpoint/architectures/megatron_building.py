"""The arguments with which Megatron builds a Hugging Face model, or why there are none."""

from collections.abc import Mapping
from typing import Any

from shardmill_workers.checkpoint.architectures import families
from shardmill_workers.checkpoint.architectures.megatron_arguments import (
    Arguments,
    normalized,
)
from shardmill_workers.checkpoint.architectures.model import Model
from shardmill_workers.errors import UnsupportedError, name_some

LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
"""Megatron's flags cannot change these."""
LATENT_SIZES = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}


def _refuse_config(model: Model, wrong: Mapping[str, Any]) -> None:
    if keys := [f"{key} {model.get(key)!r:.200}" for key in wrong if wrong[key]]:
        raise UnsupportedError(f"Megatron has no flags for a model with {name_some(keys)}")


def _rope_arguments(model: Model) -> Arguments:
    key = "rope_scaling" if model.get("rope_scaling") else "rope_parameters"
    rope, is_latent = model.get(key, {}), model.family is families.DEEPSEEK_V3
    kind, factor = rope.get("rope_type", rope.get("type", "default")), rope.get("factor")
    theta = rope.get("rope_theta") or model.get("rope_theta", 10000)
    is_partial = rope.get("partial_rotary_factor", model.get("partial_rotary_factor", 1)) != 1
    _refuse_config(model, {"rope_theta": theta != int(theta), "partial_rotary_factor": is_partial})
    found = {"position_embedding_type": "rope", "rotary_base": int(theta)}
    if kind == "default":
        return found | ({"rope_type": "rope"} if is_latent else {})
    if is_latent and kind == "yarn" and not rope.get("attention_factor"):
        scales = {name: rope.get(name) for name in ("mscale", "mscale_all_dim")}
        fits = all((rope.get(name) or usual) == usual for name, usual in YARN.items())
        if fits and rope.get("truncate", True) and (scales["mscale"] or not any(scales.values())):
            own = {"rope_type": "yarn", "rotary_scaling_factor": factor}
            return found | own | (scales if all(scales.values()) else {})
    if not is_latent and kind == "llama3" and all(rope.get(k) == v for k, v in LLAMA3.items()):
        return found | {"use_rope_scaling": True, "rope_scaling_factor": factor}
    _refuse_config(model, {key: is_latent or kind != "linear" or factor != int(factor)})
    return found | {"rotary_seq_len_interpolation_factor": int(factor)}


def _expert_arguments(model: Model) -> Arguments:
    sizes, is_latent = model.sizes, model.family is families.DEEPSEEK_V3
    topk, is_normalized = model.get("num_experts_per_tok", 2), bool(model.get("norm_topk_prob"))
    pattern = [int(layer in model.sparse) for layer in range(sizes["layers"])]
    found = {
        "num_experts": sizes["experts"],
        "moe_ffn_hidden_size": sizes["expert_ffn"],
        "moe_router_topk": topk,
        "moe_layer_freq": 1 if all(pattern) else pattern,
    }
    if not is_latent:
        _refuse_config(model, {"num_experts_per_tok": is_normalized and topk == 1})
        return found | {"moe_router_pre_softmax": not is_normalized}
    groups, chosen = model.get("n_group", 8), model.get("topk_group", 4)
    odd = {"norm_topk_prob": is_normalized != (topk > 1)}
    _refuse_config(model, odd | {"topk_group": chosen != groups and topk // chosen != 2})
    if chosen != groups:
        found |= {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}
    return found | {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": model.get("routed_scaling_factor", 2.5),
        "moe_shared_expert_intermediate_size": sizes["shared_ffn"] or None,
    }


def arguments_of(model: Model) -> Arguments:
    sizes, family, get = model.sizes, model.family, model.get
    found: Arguments = {
        "num_layers": sizes["layers"],
        "hidden_size": sizes["hidden"],
        "ffn_hidden_size": sizes["ffn"] if len(model.sparse) < sizes["layers"] else None,
        "num_attention_heads": sizes["heads"],
        "max_position_embeddings": sizes["positions"] or None,
        "vocab_size": sizes["vocab"],
        "untie_embeddings_and_output_weights": bool(sizes["untied"]),
    }
    if family is families.GPT2:
        activation = get("activation_function", "gelu_new")
        odd = {
            "activation_function": activation not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": not get("scale_attn_weights", True),
            "scale_attn_by_inverse_layer_idx": get("scale_attn_by_inverse_layer_idx"),
        }
        _refuse_config(model, odd)
        found["norm_epsilon"] = get("layer_norm_epsilon", 1e-5)
        found |= {"attention_dropout": get("attn_pdrop"), "hidden_dropout": get("resid_pdrop")}
        return normalized(found | {"bias_gelu_fusion": activation != "gelu"})
    is_latent = family is families.DEEPSEEK_V3
    odd = {
        "hidden_act": get("hidden_act", "silu") not in ("silu", "swish"),
        "attention_bias": sizes["output_bias"] != sizes["mlp_bias"],
        "use_sliding_window": get("use_sliding_window"),
        "rope_interleave": is_latent and not get("rope_interleave"),
    }
    _refuse_config(model, odd)
    window = get("sliding_window") if family in (families.MISTRAL, families.MIXTRAL) else None
    found |= {
        "normalization": "RMSNorm",
        "norm_epsilon": get("rms_norm_eps", 1e-6),
        "swiglu": True,
        "attention_dropout": get("attention_dropout", 0.0),
        "hidden_dropout": 0.0,
        "add_bias_linear": bool(sizes["mlp_bias"]),
        "add_qkv_bias": family is families.QWEN2,
        "qk_layernorm": is_latent or family in (families.QWEN3, families.QWEN3_MOE),
        "window_size": (window - 1, 0) if window else None,
        **_rope_arguments(model),
        **(_expert_arguments(model) if model.sparse else {}),
    }
    if is_latent:
        found |= {key: get(name) for key, name in LATENT_SIZES.items()}
        found["multi_latent_attention"] = True
    else:
        found |= {"group_query_attention": True, "num_query_groups": sizes["kv_heads"]}
        found["kv_channels"] = sizes["head"]
    found["ffn_hidden_size"] = found["ffn_hidden_size"] or sizes["expert_ffn"]
    return normalized(found)
