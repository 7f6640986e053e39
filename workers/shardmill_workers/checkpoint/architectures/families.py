"""The families that have rules."""

from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.rules import (
    Architecture,
    Block,
    Convention,
    Module,
    Rule,
    rule,
)
from shardmill_workers.checkpoint.architectures.views import Fused, Reordered, Transposed

_HF, _MEGATRON, _TITAN = "model.layers.{layer}", "decoder.layers.{layer}", "layers.{layer}"
_ATTENTION = f"{_MEGATRON}.self_attention"


def _module(name: str, *shape: str, **options: Any) -> Module:
    return Module(f"{name}.{{kind}}", shape, **options)


def _renamed(module: Module, megatron: str, titan: str | None = None) -> Block:
    rules: dict[Convention, list[Rule]] = {"megatron": [rule(megatron + "{kind}", module)]}
    return rules | ({"titan": [rule(titan + ".{kind}", module)]} if titan else {})


def _gated(prefix: str, names: str, width: str, **options: Any) -> tuple[Module, Module, Module]:
    gate, up, down = (f"{_HF}.{prefix}.{name}" for name in names.split())
    wide = (_module(name, width, "hidden", **options) for name in (gate, up))
    return next(wide), next(wide), _module(down, "hidden", width, **options)


def _gated_mlp(
    megatron: str, modules: tuple[Module, Module, Module]
) -> dict[Convention, list[Rule]]:
    gate, up, down = modules
    halves, prefix = Fused((gate.shape[0], up.shape[0])), f"{_MEGATRON}.{megatron}"
    fc1, fc2 = (f"{prefix}.linear_fc{number}.{{kind}}" for number in (1, 2))
    return {"megatron": [rule(fc1, gate, up, halves), rule(fc2, down)]}


def _experts(prefix: str, names: str) -> Block:
    router = _module(f"{_HF}.{prefix}.gate", "experts", "hidden", only_if="sparse")
    modules = _gated(f"{prefix}.experts.{{expert}}", names, "expert_ffn", only_if="sparse")
    fc1, fc2 = _gated_mlp("mlp.experts.experts", modules)["megatron"]
    return {
        "megatron": [rule(f"{_MEGATRON}.mlp.router.weight", router), fc1, fc2],
        "live": [
            rule(f"{_HF}.mlp.gate.weight", router),
            fc1._replace(name=f"{_HF}.mlp.experts.gate_up_proj"),
            fc2._replace(name=f"{_HF}.mlp.experts.down_proj"),
        ],
    }


EMBEDDING = _renamed(
    _module("model.embed_tokens", "vocab", "hidden"), "embedding.word_embeddings.", "tok_embeddings"
)
HEAD = _renamed(_module("lm_head", "vocab", "hidden", only_if="untied"), "output_layer.", "output")
RMS_NORMS = [
    _renamed(_module(name, "hidden"), megatron, titan)
    for name, megatron, titan in (
        (
            f"{_HF}.input_layernorm",
            f"{_ATTENTION}.linear_qkv.layer_norm_",
            f"{_TITAN}.attention_norm",
        ),
        (
            f"{_HF}.post_attention_layernorm",
            f"{_MEGATRON}.mlp.linear_fc1.layer_norm_",
            f"{_TITAN}.ffn_norm",
        ),
        ("model.norm", "decoder.final_layernorm.", "norm"),
    )
]

_Q, _K, _V = (
    _module(f"{_HF}.self_attn.{letter}_proj", rows, "hidden", bias="qkv_bias")
    for letter, rows in (("q", "queries"), ("k", "keys"), ("v", "keys"))
)
_O = _module(f"{_HF}.self_attn.o_proj", "hidden", "values", bias="output_bias")
GROUPED_ATTENTION: Block = {
    "megatron": [
        rule(
            f"{_ATTENTION}.linear_qkv.{{kind}}",
            _Q,
            _K,
            _V,
            Fused(("queries", "keys", "keys"), "kv_heads"),
        ),
        rule(f"{_ATTENTION}.linear_proj.{{kind}}", _O),
    ],
    # Its RoPE pairs neighbouring rows of a head, and transformers' the rows of its two halves.
    "titan": [
        rule(
            f"{_TITAN}.attention.wq.{{kind}}",
            _Q,
            Reordered(("heads", "two", "half_head"), (0, 2, 1)),
        ),
        rule(
            f"{_TITAN}.attention.wk.{{kind}}",
            _K,
            Reordered(("kv_heads", "two", "half_head"), (0, 2, 1)),
        ),
        rule(f"{_TITAN}.attention.wv.{{kind}}", _V),
        rule(f"{_TITAN}.attention.wo.{{kind}}", _O),
    ],
}
QK_NORMS = [
    _renamed(_module(f"{_HF}.self_attn.{letter}_norm", "head"), f"{_ATTENTION}.{letter}_layernorm.")
    for letter in "qk"
]
LATENT_ATTENTION = [
    _renamed(
        _module(f"{_HF}.self_attn.{name}", *shape, only_if=only_if), f"{_ATTENTION}.{megatron}"
    )
    for name, shape, only_if, megatron in (
        ("q_proj", ("latent_queries", "hidden"), "no_q_rank", "linear_q_proj."),
        ("q_a_proj", ("q_rank", "hidden"), "q_rank", "linear_q_down_proj."),
        ("q_a_layernorm", ("q_rank",), "q_rank", "linear_q_up_proj.layer_norm_"),
        ("q_b_proj", ("latent_queries", "q_rank"), "q_rank", "linear_q_up_proj."),
        ("kv_a_proj_with_mqa", ("kv_rank_and_rope", "hidden"), "one", "linear_kv_down_proj."),
        ("kv_a_layernorm", ("kv_rank",), "one", "linear_kv_up_proj.layer_norm_"),
        ("kv_b_proj", ("latent_keys", "kv_rank"), "one", "linear_kv_up_proj."),
        ("o_proj", ("hidden", "values"), "one", "linear_proj."),
    )
]

_USUAL = "gate_proj up_proj down_proj"
_MLP = _gated("mlp", _USUAL, "ffn", bias="mlp_bias", only_if="dense")
GATED_MLP: Block = _gated_mlp("mlp", _MLP) | {
    "titan": [
        rule(f"{_TITAN}.feed_forward.w{number}.{{kind}}", module)
        for number, module in zip((1, 3, 2), _MLP, strict=True)
    ]
}
EXPERTS = _experts("mlp", _USUAL)
SHARED_EXPERTS = _gated_mlp(
    "mlp.shared_experts",
    _gated("mlp.shared_experts", _USUAL, "shared_ffn", only_if="sparse shared_ffn"),
)
ROUTER_BIAS: Block = {
    "megatron": [
        rule(
            f"{_MEGATRON}.mlp.router.expert_bias",
            Module(f"{_HF}.mlp.gate.e_score_correction_bias", ("experts",), only_if="sparse"),
        )
    ]
}

_GPT2 = "transformer.h.{layer}"
_BY_HEAD = Reordered(("three", "heads", "head"), (1, 0, 2))
GPT2_LAYERS: Block = {
    "megatron": [
        rule("embedding.word_embeddings.weight", _module("transformer.wte", "vocab", "hidden")),
        rule(
            "embedding.position_embeddings.weight",
            _module("transformer.wpe", "positions", "hidden"),
        ),
        *(
            rule(megatron + "{kind}", _module(name, "hidden", bias="one"))
            for name, megatron in (
                (f"{_GPT2}.ln_1", f"{_ATTENTION}.linear_qkv.layer_norm_"),
                (f"{_GPT2}.ln_2", f"{_MEGATRON}.mlp.linear_fc1.layer_norm_"),
                ("transformer.ln_f", "decoder.final_layernorm."),
            )
        ),
        *(
            rule(
                f"{_MEGATRON}.{megatron}.{{kind}}",
                _module(f"{_GPT2}.{name}", *shape, bias="one", bias_axis=1),
                Transposed(),
                *views,
            )
            for name, shape, megatron, views in (
                ("attn.c_attn", ("hidden", "fused_qkv"), "self_attention.linear_qkv", [_BY_HEAD]),
                ("attn.c_proj", ("hidden", "hidden"), "self_attention.linear_proj", []),
                ("mlp.c_fc", ("hidden", "ffn"), "mlp.linear_fc1", []),
                ("mlp.c_proj", ("ffn", "hidden"), "mlp.linear_fc2", []),
            )
        ),
    ]
}

_DECODER = Architecture("", "", [EMBEDDING, *RMS_NORMS, HEAD])
LLAMA = Architecture(
    "llama", "LlamaForCausalLM", [EMBEDDING, *RMS_NORMS, GROUPED_ATTENTION, GATED_MLP, HEAD]
)
MISTRAL = replace(
    LLAMA, model_type="mistral", class_name="MistralForCausalLM", defaults={"sliding_window": 4096}
)
QWEN2 = LLAMA.extended("qwen2", "Qwen2ForCausalLM", qkv_bias=True)
QWEN3 = LLAMA.extended("qwen3", "Qwen3ForCausalLM", QK_NORMS, head_dim=128)
MIXTRAL = LLAMA.extended(
    "mixtral",
    "MixtralForCausalLM",
    [_experts("block_sparse_moe", "w1 w3 w2")],
    rope_theta=1e6,
    rms_norm_eps=1e-5,
    norm_topk_prob=True,
)
QWEN3_MOE = LLAMA.extended("qwen3_moe", "Qwen3MoeForCausalLM", [*QK_NORMS, EXPERTS])
_DEEPSEEK = [*LATENT_ATTENTION, GATED_MLP, EXPERTS, SHARED_EXPERTS, ROUTER_BIAS]
DEEPSEEK_V3 = _DECODER.extended(
    "deepseek_v3", "DeepseekV3ForCausalLM", _DEEPSEEK, rope_interleave=True, norm_topk_prob=True
)
GPT2 = Architecture(
    "gpt2",
    "GPT2LMHeadModel",
    [GPT2_LAYERS, {"megatron": HEAD["megatron"]}],
    {"tie_word_embeddings": True},
)

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, DEEPSEEK_V3, GPT2)
}
