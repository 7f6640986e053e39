"""Megatron's settings under one set of names, and as flags."""

from collections.abc import Mapping
from typing import Any

Arguments = dict[str, Any]

INEXPRESSIBLE: Arguments = {
    **dict.fromkeys(
        (
            *("rotary_interleaved", "apply_layernorm_1p", "squared_relu", "quick_geglu"),
            *("apply_residual_connection_post_layernorm", "attention_output_gate", "qk_l2_norm"),
            *("use_mup", "moe_apply_probs_on_input", "moe_shared_expert_gate"),
        ),
        False,
    ),
    **dict.fromkeys(
        (
            *("no_rope_freq", "window_attn_skip_freq", "softmax_scale", "activation"),
            *("activation_func_clamp_value", "moe_mlp_glu_interleave_size", "moe_latent_size"),
            *("experimental_attention_variant", "hybrid_layer_pattern", "hybrid_override_pattern"),
            *("heterogeneous_layers_config_path", "mrope_section"),
            "moe_shared_expert_glu_interleave_size",
        ),
        None,
    ),
    "rotary_percent": 1.0,
    "glu_linear_offset": 0.0,
    "softmax_type": "vanilla",
}
"""Their defaults. Any other value gives a function that none of the families computes."""

DEFAULTS: Arguments = {
    **dict.fromkeys(("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads")),
    "group_query_attention": False,
    **dict.fromkeys(("num_query_groups", "kv_channels", "max_position_embeddings", "vocab_size")),
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "swiglu": False,
    "openai_gelu": False,
    "bias_gelu_fusion": True,
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "untie_embeddings_and_output_weights": False,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    **dict.fromkeys(("rotary_seq_len_interpolation_factor", "window_size")),
    **dict.fromkeys(("num_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")),
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_enable_expert_bias": False,
    **dict.fromkeys(f"moe_router_{n}" for n in ("topk_scaling_factor", "num_groups", "group_topk")),
    "multi_latent_attention": False,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim")),
    **dict.fromkeys(("v_head_dim", "rope_type", "mtp_num_layers")),
    "rotary_scaling_factor": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    **INEXPRESSIBLE,
    **dict.fromkeys(("yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow")),
    "yarn_correction_range_round_to_int": None,
    **dict.fromkeys(("mup_base_hidden_size", "mup_base_head_dim", "moe_expert_capacity_factor")),
    **dict.fromkeys(("mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power"), 1.0),
    **dict.fromkeys(("attention_dropout", "hidden_dropout"), 0.1),
    "moe_router_load_balancing_type": "aux_loss",
    "moe_aux_loss_coeff": 0.0,
    "moe_router_bias_update_rate": 1e-3,
    **dict.fromkeys(("decoupled_lr", "decoupled_min_lr")),
    "apply_wd_to_qk_layernorm": False,
    "optimizer": "adam",
}
"""What describes a model and its optimizer's groups, in the order of its flags."""

_LATENT_SIZES = ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_OTHER_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "rope_scaling": "use_rope_scaling",
    "rope_theta": "rotary_base",
    "moe_router_topk_limited_devices": "moe_router_group_topk",
    "num_key_value_heads": "num_query_groups",
}
"""Those of newer releases, of Megatron-core's configs and of Megatron-DeepSpeed."""
_IN_ONE_WORD = ("window_size", "moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
_WHOLE_NUMBERS = ("rotary_base", "rotary_seq_len_interpolation_factor")
_SWITCHES_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
}


def _from_core_config(config: Mapping[str, Any]) -> Arguments:
    """Megatron-Bridge and NeMo save the config that the arguments would have made."""
    activation = config.get("activation_func")
    activation = activation.get("_target_") if isinstance(activation, dict) else activation
    kind = str(activation).rpartition(".")[2], bool(config["gated_linear_unit"])
    is_known = kind in (("silu", True), ("gelu", False), ("openai_gelu", False))
    scaling = {"use_rope_scaling": True, "rope_scaling_factor": config.get("scale_factor")}
    return {
        "swiglu": kind == ("silu", True),
        "openai_gelu": kind[0] == "openai_gelu",
        "activation": None if is_known else f"{'gated ' * kind[1]}{kind[0]}",
        "bias_gelu_fusion": bool(config.get("bias_activation_fusion")),
        "group_query_attention": True,
        "untie_embeddings_and_output_weights": not config.get(
            "share_embeddings_and_output_weights", True
        ),
        "max_position_embeddings": config.get("seq_length"),
        **(scaling if config.get("scale_factor") else {}),
    }


def normalized(saved: Mapping[str, Any]) -> Arguments:
    """With every key of `DEFAULTS`, and the sizes that Megatron would derive."""
    given = {key: value for key, value in saved.items() if value is not None}
    found = (
        DEFAULTS | given | {new: given[old] for old, new in _OTHER_NAMES.items() if old in given}
    )
    if "gated_linear_unit" in saved and "swiglu" not in saved:
        found |= {k: v for k, v in _from_core_config(saved).items() if v is not None}
    if found.get("use_rotary_position_embeddings"):
        found["position_embedding_type"] = "rope"
    if isinstance(experts := found["num_experts"], list):  # Megatron-DeepSpeed's, by layer
        found["num_experts"] = max(experts) if max(experts) > 1 else None
    found["normalization"] = "RMSNorm" if "rms" in found["normalization"].lower() else "LayerNorm"
    if heads := found["num_attention_heads"]:
        is_grouped = found["group_query_attention"] or "num_key_value_heads" in given
        found["num_query_groups"] = (is_grouped and found["num_query_groups"]) or heads
        found["group_query_attention"] = found["num_query_groups"] != heads
        found["kv_channels"] = found["kv_channels"] or found["hidden_size"] // heads
    if found["num_experts"]:
        found["moe_ffn_hidden_size"] = found["moe_ffn_hidden_size"] or found["ffn_hidden_size"]
    if not found["multi_latent_attention"]:
        found |= dict.fromkeys(_LATENT_SIZES)
    return found


def flag_of(key: str, value: Any) -> list[str]:
    flag = f"--{key.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag if value else _SWITCHES_OFF.get(key, f"--no-{flag[2:]}")]
    if isinstance(value, list | tuple):
        if key not in _IN_ONE_WORD:
            return [flag, *map(str, value)]
        items = ",".join(map(str, value))
        return [flag, items if key == "window_size" else f"[{items}]"]
    is_count = key in _WHOLE_NUMBERS and isinstance(value, float) and value.is_integer()
    return [flag, str(int(value) if is_count else value)]


def model_flags(arguments: Arguments) -> list[str]:
    unneeded = () if arguments["group_query_attention"] else ("num_query_groups",)
    changed = (k for k, usual in DEFAULTS.items() if arguments[k] != usual and k not in unneeded)
    return [word for key in changed for word in flag_of(key, arguments[key])]
