"""A family and a config: which tensors the model has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardmill_workers.checkpoint.architectures.families import (
    DEEPSEEK_V3,
    FAMILIES,
    LLAMA,
    MIXTRAL,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
)
from shardmill_workers.checkpoint.architectures.rules import Architecture, Convention, Pairing
from shardmill_workers.checkpoint.architectures.views import Sizes
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.torch_pickle import Shape

_MOST_TENSORS = 1_000_000
_WITH_BIASES = (LLAMA, QWEN3, QWEN3_MOE)
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "num_experts": "num_local_experts",
    "num_local_experts": "n_routed_experts",
}


@dataclass
class Model:
    family: Architecture
    config: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        """A field of the config, under any of its names."""
        if (value := self.config.get(key, self.family.defaults.get(key))) is not None:
            return value
        return self.get(_OTHER_NAMES[key], default) if key in _OTHER_NAMES else default

    def _count(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < 0:
            raise UnsupportedError(f"the model's config needs a whole number as its {key}")
        return value

    @cached_property
    def sizes(self) -> Sizes:
        count, is_latent = self._count, self.family is DEEPSEEK_V3
        hidden, heads = count("hidden_size"), max(count("num_attention_heads"), 1)
        head, kv_heads = count("head_dim", hidden // heads), count("num_key_value_heads", heads)
        ffn, layers = count("intermediate_size", 4 * hidden), count("num_hidden_layers")
        expert_ffn, has_bias = count("moe_intermediate_size", ffn), self.get("attention_bias")
        experts = count("num_experts", 0) if self.family in (MIXTRAL, QWEN3_MOE, DEEPSEEK_V3) else 0
        if layers * max(experts, 1) > _MOST_TENSORS:
            raise UnsupportedError(f"the model's config describes over {_MOST_TENSORS:,} tensors")
        nope, rope, value = (count(f"{n}_head_dim", 0) for n in ("qk_nope", "qk_rope", "v"))
        q_rank, kv_rank = count("q_lora_rank", 0), count("kv_lora_rank", 0)
        return {
            "one": 1,
            "two": 2,
            "three": 3,
            "hidden": hidden,
            "layers": layers,
            "ffn": ffn,
            "heads": heads,
            "kv_heads": max(kv_heads, 1),
            "head": head,
            "half_head": head // 2,
            "queries": heads * head,
            "keys": kv_heads * head,
            "fused_qkv": 3 * hidden,
            "q_rank": q_rank,
            "no_q_rank": not q_rank,
            "kv_rank": kv_rank,
            "experts": experts,
            "expert_ffn": expert_ffn,
            "kv_rank_and_rope": kv_rank + rope,
            "values": heads * (value if is_latent else head),
            "latent_queries": heads * (nope + rope),
            "latent_keys": heads * (nope + value),
            "shared_ffn": count("n_shared_experts", 0) * expert_ffn,
            "vocab": count("vocab_size"),
            "positions": count("max_position_embeddings", 0),
            "untied": not self.get("tie_word_embeddings"),
            "qkv_bias": self.family is QWEN2 or (self.family in _WITH_BIASES and bool(has_bias)),
            "output_bias": self.family in _WITH_BIASES and bool(has_bias),
            "mlp_bias": self.family is LLAMA and bool(self.get("mlp_bias")),
        }

    @cached_property
    def sparse(self) -> frozenset[int]:
        """The layers that have experts."""
        layers = range(self._count("first_k_dense_replace", 0), self.sizes["layers"])
        every, dense = self._count("decoder_sparse_step", 1) or 1, self.get("mlp_only_layers", ())
        return frozenset(
            n for n in layers if self.sizes["experts"] and (n + 1) % every == 0 and n not in dense
        )

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.family.shapes(self.sizes, self.sparse)

    @property
    def embedding(self) -> str:
        return next(iter(self.shapes))

    def pairings(self, convention: Convention) -> list[Pairing]:
        return self.family.pairings(convention, self.sizes, self.sparse)


def model_of(config: Mapping[str, Any] | None) -> Model | None:
    """None unless it is the plain causal language model of a family that has rules."""
    if config is None or (family := FAMILIES.get(str(config.get("model_type")))) is None:
        return None
    is_plain = config.get("architectures") in (None, [], [family.class_name])
    return Model(family, config) if is_plain and not config.get("quantization_config") else None
