"""One module's parameter: how tensor parallelism cuts it, and when it was registered."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill_workers.checkpoint.architectures.megatron_names import EXPERTS
from shardmill_workers.checkpoint.tensor import Tensor, concatenate, join_parts, stack

BUFFERS = re.compile(r"\.(expert_bias|local_tokens_per_expert)$")
_LAYER = re.compile(r"(decoder|mtp)\.layers\.(?:(\d+)\.)?(?:(?:transformer|mtp_model)_layer\.)?")
_BLOCKS = ("embedding", "decoder.layers", "decoder", "mtp", "output_layer")
_QUERIES = "self_attention.linear_q_proj self_attention.linear_q_down_proj"
_LOCAL = f"""
    word_embeddings position_embeddings enorm hnorm eh_proj
    input_layernorm self_attention.linear_qkv.layer_norm self_attention.linear_proj
    self_attention.linear_qkv {_QUERIES} self_attention.linear_q_up_proj.layer_norm
    self_attention.linear_q_up_proj self_attention.linear_kv_down_proj
    self_attention.linear_kv_up_proj.layer_norm self_attention.linear_kv_up_proj
    self_attention.q_layernorm self_attention.k_layernorm self_attention.kv_layernorm
    pre_mlp_layernorm mlp.linear_fc1.layer_norm mlp.router mlp.linear_fc1 mlp.linear_fc2
    mlp.experts.experts.linear_fc1 mlp.experts.experts.linear_fc2
    mlp.shared_experts.linear_fc1 mlp.shared_experts.linear_fc2 final_layernorm output_layer
""".split()
"""The order in which Megatron's own layers register their modules."""
_FUSED = sorted(_LOCAL, key=lambda m: _LOCAL.index(m) + 1.5 * m.endswith("qkv.layer_norm"))
"""Transformer Engine's: the first norm is a part of the linear that follows `linear_proj`."""


class Cut(NamedTuple):
    """Along `axis` it has so many sections, of each of which every rank holds a share."""

    axis: int
    sections: int = 1

    def share(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        length = whole.shape[self.axis] // (self.sections * ranks)
        starts = ((section * ranks + rank) * length for section in range(self.sections))
        return concatenate([whole.narrow(self.axis, at, length) for at in starts], self.axis)

    def join(self, shares: Sequence[Tensor]) -> Tensor:
        width = shares[0].shape[self.axis] // self.sections
        return join_parts(shares, self.axis, [[width] * len(shares)] * self.sections)


@dataclass(eq=False, slots=True)
class Slot:
    key: str
    """In a `torch_dist` checkpoint."""
    index: tuple[int, ...]
    """Its layer and expert, where that key stacks them."""
    cut: Cut | None
    shares: list[Tensor]
    """Of the weight, by tensor-parallel rank."""
    states: dict[str, list[Tensor]] = field(default_factory=dict)
    """The same of the optimizer's states."""

    @property
    def title(self) -> str:
        return self.key + "".join(f"[{at}]" for at in self.index)

    @property
    def expert(self) -> int | None:
        return self.index[-1] if EXPERTS in self.key else None

    @property
    def block(self) -> tuple[int, int]:
        """Orders the layers and what lies around them."""
        part = next((n for n, start in enumerate(_BLOCKS) if self.key.startswith(start)), -1)
        match = _LAYER.match(self.key)
        return part, int(match[2] or (self.index or (0,))[0]) if match else 0

    def rank_in_block(self, is_fused: bool) -> int | None:
        """None for a module that is not known."""
        own = re.sub(r"^(embedding|decoder)\.", "", _LAYER.sub("", self.key, count=1))
        module, order = re.sub(r"[._](weight|bias)$", "", own), _FUSED if is_fused else _LOCAL
        return 2 * order.index(module) + own.endswith("bias") if module in order else None

    def joined(self, shares: Sequence[Tensor]) -> Tensor:
        return self.cut.join(shares) if self.cut and shares[1:] else shares[0]


def as_registered(slots: Iterable[Slot], is_fused: bool) -> list[Slot]:
    """The likely order. It decides only between tensors of equal values."""
    return sorted(slots, key=lambda s: (s.block, s.rank_in_block(is_fused) or 0, s.index))


def restacked(tensors: Sequence[tuple[tuple[int, ...], Tensor]]) -> Tensor:
    """One key's tensor, from those of its slots by their indices."""
    if not tensors[0][0]:
        return tensors[0][1]
    inner = defaultdict(list)
    for index, tensor in tensors:
        inner[index[0]].append((index[1:], tensor))
    if sorted(inner) != list(range(len(inner))):
        raise ValueError("some layers or experts lack a tensor that the others have")
    return stack([restacked(inner[at]) for at in range(len(inner))])
