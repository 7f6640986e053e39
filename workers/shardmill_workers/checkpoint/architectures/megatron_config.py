"""Megatron's settings as a Hugging Face config.

What changes the model's function is translated or refused.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures import families
from shardmill_workers.checkpoint.architectures.megatron_arguments import (
    DEFAULTS,
    INEXPRESSIBLE,
    Arguments,
    flag_of,
    normalized,
)
from shardmill_workers.checkpoint.architectures.megatron_building import (
    LATENT_SIZES,
    LLAMA3,
    YARN,
    arguments_of,
)
from shardmill_workers.checkpoint.architectures.megatron_names import EMBEDDING
from shardmill_workers.checkpoint.architectures.model import model_of
from shardmill_workers.checkpoint.architectures.rules import Architecture
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import zeros
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import FLOAT32

Config = dict[str, Any]

_LATENT_EPSILON = 1e-6
"""Of the norms inside transformers' latent attention, whatever its config says."""
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
}
_FREE_TO_DIFFER = (
    *("vocab_size", "max_position_embeddings", "bias_gelu_fusion"),
    *("attention_dropout", "hidden_dropout"),
)
"""Megatron pads the first, ignores the second under RoPE, and picks GELU's kernel by the third."""


def _refuse(arguments: Arguments, wrong: Mapping[str, Any]) -> None:
    """`wrong` says of some arguments whether they are."""
    if flags := [" ".join(flag_of(key, arguments.get(key))) for key in wrong if wrong[key]]:
        raise UnsupportedError(
            f"the run has {name_some(flags)}, with which it is none of transformers' "
            f"{', '.join(families.FAMILIES)}; --format safetensors and --format megatron still work"
        )


def _family(a: Arguments) -> Architecture:
    if a["multi_latent_attention"]:
        return families.DEEPSEEK_V3
    if a["num_experts"]:
        return families.QWEN3_MOE if a["qk_layernorm"] else families.MIXTRAL
    if not a["swiglu"] and a["normalization"] == "LayerNorm":
        return families.GPT2
    if a["qk_layernorm"]:
        return families.QWEN3
    if a["add_qkv_bias"] and not a["add_bias_linear"]:
        return families.QWEN2
    return families.MISTRAL if a["window_size"] else families.LLAMA


def _refuse_inexpressible(a: Arguments, family: Architecture) -> None:
    is_gpt2, is_latent = family is families.GPT2, family is families.DEEPSEEK_V3
    has_window = family in (families.MISTRAL, families.MIXTRAL)
    _refuse(
        a,
        {key: a[key] != usual for key, usual in INEXPRESSIBLE.items()}
        | {
            "position_embedding_type": a["position_embedding_type"]
            != ("learned_absolute" if is_gpt2 else "rope"),
            "normalization": not is_gpt2 and a["normalization"] != "RMSNorm",
            "swiglu": not is_gpt2 and not a["swiglu"],
            "group_query_attention": is_gpt2 and a["group_query_attention"],
            "qk_layernorm": is_latent and not a["qk_layernorm"],
            "window_size": a["window_size"] and (not has_window or a["window_size"][1]),
            "rotary_seq_len_interpolation_factor": a["rotary_seq_len_interpolation_factor"]
            and a["use_rope_scaling"],
        },
    )


def _rope(a: Arguments) -> Config:
    factor = float(a["rotary_scaling_factor"])
    if a["multi_latent_attention"]:
        is_yarn = a["rope_type"] != "rope"
        is_scaled = bool(a["mscale"] and a["mscale_all_dim"])
        odd_scale = (not is_scaled and (a["mscale"], a["mscale_all_dim"]) != (1, 0)) and is_yarn
        odd = {"mscale": odd_scale, "mscale_all_dim": not is_yarn and a["mscale_all_dim"]}
        _refuse(a, odd if factor > 1 else {})
        if not is_yarn or factor == 1:
            return {"rope_type": "default"}
        fixed = {key: a.get(key) or usual for key, usual in YARN.items()}
        scales = {key: float(a[key]) for key in ("mscale", "mscale_all_dim") if is_scaled}
        betas = {key: float(fixed[key]) for key in ("beta_fast", "beta_slow")}
        return {"rope_type": "yarn", "factor": factor, **fixed, **betas, **scales}
    if a["use_rope_scaling"]:
        bands = {key: float(a.get(key) or LLAMA3[key]) for key in LLAMA3 if "freq" in key}
        length = {"original_max_position_embeddings": a.get("old_context_len") or 8192}
        return {"rope_type": "llama3", "factor": float(a["rope_scaling_factor"]), **bands, **length}
    if stretch := a["rotary_seq_len_interpolation_factor"]:
        return {"rope_type": "linear", "factor": float(stretch)}
    return {"rope_type": "default"}


def _experts(a: Arguments, family: Architecture) -> Config:
    layers, pattern, topk = range(a["num_layers"]), a["moe_layer_freq"], a["moe_router_topk"]
    dense = [n for n in layers if not (pattern[n] if type(pattern) is list else n % pattern == 0)]
    is_latent, is_mixtral = family is families.DEEPSEEK_V3, family is families.MIXTRAL
    groups, chosen = a["moe_router_num_groups"] or 1, a["moe_router_group_topk"]
    is_limited = chosen is not None and chosen != groups
    shared, width = a["moe_shared_expert_intermediate_size"] or 0, a["moe_ffn_hidden_size"]
    scale = a["moe_router_topk_scaling_factor"] or 1
    _refuse(
        a,
        {
            "moe_router_score_function": a["moe_router_score_function"]
            != ("sigmoid" if is_latent else "softmax"),
            "moe_router_load_balancing_type": "sinkhorn"
            in str(a.get("moe_router_load_balancing_type")),
            "moe_router_pre_softmax": is_mixtral and a["moe_router_pre_softmax"],
            "moe_router_topk_scaling_factor": not is_latent and scale != 1,
            # Megatron ranks a group by its best topk / group_topk experts, transformers by two.
            "moe_router_group_topk": is_limited and (not is_latent or topk // chosen != 2),
            "moe_shared_expert_intermediate_size": shared % width if is_latent else shared,
            "moe_layer_freq": dense and (is_mixtral or (is_latent and dense[-1] >= len(dense))),
        },
    )
    config = {"num_experts_per_tok": topk}
    if is_mixtral:
        return config | {"num_local_experts": a["num_experts"], "intermediate_size": width}
    config["moe_intermediate_size"] = width
    if not is_latent:
        own = {"num_experts": a["num_experts"], "decoder_sparse_step": 1, "mlp_only_layers": dense}
        return config | own | {"norm_topk_prob": not a["moe_router_pre_softmax"]}
    return config | {
        "n_routed_experts": a["num_experts"],
        "n_shared_experts": shared // width,
        "first_k_dense_replace": len(dense),
        "n_group": groups if is_limited else 1,
        "topk_group": chosen if is_limited else 1,
        "routed_scaling_factor": float(scale),
        "norm_topk_prob": topk > 1,
    }


def config_of(a: Arguments) -> Config:
    _refuse_inexpressible(a, family := _family(a))
    config: Config = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        "vocab_size": a["vocab_size"],
        "tie_word_embeddings": not a["untie_embeddings_and_output_weights"],
        **dict.fromkeys(("bos_token_id", "eos_token_id")),  # Megatron does not save them
    }
    if family is families.GPT2:
        is_tanh = a["bias_gelu_fusion"] or a["openai_gelu"]
        names = ("n_layer", "n_embd", "n_inner", "n_head", "n_positions")
        config |= {name: a[key] for name, key in zip(names, _SIZES, strict=True)}
        config |= dict.fromkeys(("resid_pdrop", "embd_pdrop"), a["hidden_dropout"])
        return config | {
            "attn_pdrop": a["attention_dropout"],
            "layer_norm_epsilon": a["norm_epsilon"],
            "activation_function": "gelu_new" if is_tanh else "gelu",
        }
    rope, theta = _rope(a), float(a["rotary_base"])
    config |= {name: a[key] for key, name in _SIZES.items()}
    config |= {
        "hidden_act": "silu",
        "rms_norm_eps": a["norm_epsilon"],
        "attention_dropout": a["attention_dropout"],
        "num_key_value_heads": a["num_query_groups"],
        # Before version 5, transformers would silently miss `rope_parameters`. All read these.
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }
    if family is families.DEEPSEEK_V3:
        config |= {name: a[key] for key, name in LATENT_SIZES.items()} | {"rope_interleave": True}
        config["num_key_value_heads"] = a["num_attention_heads"]
        config["first_k_dense_replace"] = a["num_layers"]
    else:
        config["head_dim"] = a["kv_channels"]
    if family is families.LLAMA:
        config |= dict.fromkeys(("attention_bias", "mlp_bias"), a["add_bias_linear"])
    if family in (families.MISTRAL, families.MIXTRAL):
        config["sliding_window"] = a["window_size"] and a["window_size"][0] + 1
    return config | (_experts(a, family) if a["num_experts"] else {})


def _require_agreement(own: Config, given: Config) -> None:
    if (model := model_of(given)) is None or (saved := model_of(own)) is None:
        return
    first, second = arguments_of(saved), arguments_of(model)
    if differing := [
        f"{key} is {first[key]} in the run and {second[key]} by the config"
        for key in DEFAULTS
        if first[key] != second[key] and key not in _FREE_TO_DIFFER
    ]:
        raise UnsupportedError(f"the config is of another model: {name_some(differing)}")


def _vocabulary(a: Arguments, rows: int, given: Config | None) -> int | None:
    """None if unknown. With a real tokenizer, Megatron saves a --vocab-size that it ignored."""
    unit = a.get("make_vocab_size_divisible_by", 128) * a.get("tensor_model_parallel_size", 1)
    stated, wanted = a["vocab_size"], (given or {}).get("vocab_size")
    known = stated if stated and 0 <= rows - stated < unit else None
    if type(wanted) is not int:
        return known
    if wanted < (known or rows - unit + 1):
        raise UnsupportedError(
            f"the config's vocabulary of {wanted} would cut tokens off the run's {known or rows}; "
            "give --model the config and tokenizer that the run had"
        )
    return min(wanted, rows) if wanted == stated else wanted


def describe(state: TrainingState) -> tuple[TrainingState, Config | None]:
    """`state` has each layer's tensors apart. A config that it has must agree with the run."""
    held = {parameter.name: parameter for parameter in state.parameters}
    if not state.arguments or EMBEDDING not in held:
        return state, state.config
    a, rows = normalized(state.arguments), held[EMBEDDING].shape[0]
    left_out, added = list(state.left_out), []
    if (vocabulary := _vocabulary(a, rows, state.config)) is None:
        left_out.append("the vocabulary's size before padding (give --model)")
    config = config_of(a | {"vocab_size": vocabulary or rows})
    if state.config:
        _require_agreement(config, state.config)
        config = state.config | {"vocab_size": config["vocab_size"]}
    if a["num_experts"] and a["moe_expert_capacity_factor"]:
        left_out.append("the dropping of tokens past an expert's capacity")
    if a["multi_latent_attention"]:
        if a["norm_epsilon"] != _LATENT_EPSILON:
            left_out.append(f"the latent norms' epsilon (transformers takes {_LATENT_EPSILON})")
        for name in (name for name in held if name.endswith(".router.weight")):
            if (bias := name.replace(".weight", ".expert_bias")) not in held:
                weight = zeros(FLOAT32, (a["num_experts"],))
                added.append(Parameter(bias, {WEIGHT: weight}, role="buffer"))
    state = replace(state, parameters=[*state.parameters, *added], left_out=left_out)
    return state, config
