"""Llama 2 7B's shapes in bf16, saved as FSDP and as Megatron do, one tensor at a time."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.convert_support.dcp_files import ChunkWriter, saved
from benchmarks.convert_support.lora_cases import llama_shapes
from benchmarks.convert_support.megatron_cases import USUAL_ARGUMENTS

FSDP_RANKS, TENSOR_PARALLEL = 8, 4
_HIDDEN, _WIDE, _HEADS, _VOCABULARY = 4096, 11_008, 32, 32_000
_SHIFT = 1012
Stacked = tuple[str, tuple[int, ...], torch.Tensor, int | None]
"""A key, the index in its stack of layers, a weight, and the axis along which ranks share it."""


class Llama:
    def __init__(self, layers: int) -> None:
        self.config = {
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16",
            "vocab_size": _VOCABULARY, "hidden_size": _HIDDEN, "intermediate_size": _WIDE,
            "num_hidden_layers": layers, "num_attention_heads": _HEADS,
            "num_key_value_heads": _HEADS, "tie_word_embeddings": False,
        }  # fmt: skip
        shapes = dict(llama_shapes(self.config))
        count = _VOCABULARY * _HIDDEN + _SHIFT * len(shapes)
        values = torch.randint(0x3000, 0x4000, (count,), dtype=torch.int16).view(torch.bfloat16)
        # Each is another window on the same random values, so none costs time or memory.
        self.weights = {
            name: values[_SHIFT * number :][: math.prod(shape)].view(shape)
            for number, (name, shape) in enumerate(shapes.items())
        }

    def save_fsdp(self, folder: Path) -> None:
        writer = ChunkWriter(folder)
        for rank in range(FSDP_RANKS):
            for name, weight in self.weights.items():
                rows = weight.chunk(FSDP_RANKS)[rank]
                offsets = [rank * len(rows), 0][: rows.dim()]
                writer.add(rank, f"model.{name}", offsets, rows.shape, rows.dtype, saved(rows))
        writer.finish(is_nested=True)
        (folder / "config.json").write_text(json.dumps(self.config))

    def _layer(self, number: int) -> Iterator[tuple[str, torch.Tensor, int | None]]:
        def own(name: str) -> torch.Tensor:
            return self.weights[f"model.layers.{number}.{name}.weight"]

        by_head = [own(f"self_attn.{name}_proj").view(_HEADS, -1, _HIDDEN) for name in "qkv"]
        yield "input_layernorm", own("input_layernorm"), None
        yield "self_attention.linear_proj", own("self_attn.o_proj"), 1
        yield "self_attention.linear_qkv", torch.cat(by_head, 1).view(-1, _HIDDEN), 0
        yield "pre_mlp_layernorm", own("post_attention_layernorm"), None
        yield "mlp.linear_fc1", torch.cat([own("mlp.gate_proj"), own("mlp.up_proj")]), 0
        yield "mlp.linear_fc2", own("mlp.down_proj"), 1

    def as_megatron(self) -> Iterator[Stacked]:
        yield "embedding.word_embeddings.weight", (), self.weights["model.embed_tokens.weight"], 0
        for number in range(self.config["num_hidden_layers"]):
            for name, weight, axis in self._layer(number):
                yield f"decoder.layers.{name}.weight", (number,), weight, axis
        yield "decoder.final_layernorm.weight", (), self.weights["model.norm.weight"], None
        yield "output_layer.weight", (), self.weights["lm_head.weight"], 0

    def save_megatron(self, folder: Path) -> None:
        writer = ChunkWriter(folder)
        for key, layer, weight, axis in self.as_megatron():
            # The gate and the up projection are each shared out.
            count = 1 if axis is None else TENSOR_PARALLEL * (2 if "fc1" in key else 1)
            for number, piece in enumerate(weight.chunk(count, axis or 0)):
                at = [*layer, *(number * n * (i == axis) for i, n in enumerate(piece.shape))]
                piece = piece[None] if layer else piece
                rank = number % TENSOR_PARALLEL
                writer.add(rank, key, at, piece.shape, piece.dtype, saved(piece))
        writer.finish()
        arguments = USUAL_ARGUMENTS | {
            "num_layers": self.config["num_hidden_layers"], "hidden_size": _HIDDEN,
            "ffn_hidden_size": _WIDE, "num_attention_heads": _HEADS, "vocab_size": _VOCABULARY,
            "tensor_model_parallel_size": TENSOR_PARALLEL,
        }  # fmt: skip
        torch.save({"args": argparse.Namespace(**arguments), "iteration": 3}, folder / "common.pt")
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
