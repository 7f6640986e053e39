"""Megatron checkpoints in its default layout: one that it saved, and synthesized large ones."""

import argparse
import math
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.convert_support.dcp_files import ChunkWriter, saved
from benchmarks.harness import data_folder

_MAKE = Path(__file__).parents[2] / "tests/live/make_megatron.py"
_SHAPE = "--num-layers 9 --hidden-size 1024 --ffn-hidden-size 3584 --num-attention-heads 16"
_BUCKET = (
    "{}optimizer.distributed.dp_group_idx_{}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"
    ".bucket_idx_{}.{}"
)
USUAL_ARGUMENTS = {
    "normalization": "RMSNorm", "swiglu": True, "add_bias_linear": False, "bf16": True,
    "position_embedding_type": "rope", "max_position_embeddings": 4096, "layernorm_epsilon": 1e-6,
    "untie_embeddings_and_output_weights": True, "transformer_impl": "local",
}  # fmt: skip
LARGE_LLAMA = USUAL_ARGUMENTS | {
    "num_layers": 20, "hidden_size": 2048, "ffn_hidden_size": 6144, "num_attention_heads": 16,
    "vocab_size": 32_768, "tensor_model_parallel_size": 2,
}  # fmt: skip
DEEPSEEK_V3 = USUAL_ARGUMENTS | {
    "num_layers": 61, "hidden_size": 7168, "ffn_hidden_size": 18_432, "num_attention_heads": 128,
    "vocab_size": 129_280, "multi_latent_attention": True, "qk_layernorm": True,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128, "num_experts": 256, "moe_ffn_hidden_size": 2048, "moe_router_topk": 8,
    "moe_shared_expert_intermediate_size": 2048, "moe_layer_freq": [0] * 3 + [1] * 58,
    "moe_router_score_function": "sigmoid", "moe_router_num_groups": 8, "moe_router_group_topk": 4,
    "expert_model_parallel_size": 64,
}  # fmt: skip
Weight = tuple[str, tuple[int, ...], int | None]
"""A key, a shape, and the axis along which ranks share it."""


def saved_llama() -> Path:
    """120M parameters in bf16 with Adam, at tensor-parallel size 2."""
    folder = data_folder("megatron-llama")
    if not (folder / "truth.safetensors").exists():
        options = ["--tp=2", "--bf16", "--use-distributed-optimizer", f"--shape={_SHAPE}"]
        options += ["--init-method-std=0.02", "--lr=1e-4"]
        command = [sys.executable, _MAKE, "save", folder, *options]
        subprocess.run(command, check=True, capture_output=True)
    return folder / "checkpoint"


def _layer(a: dict[str, Any], number: int) -> Iterator[Weight]:
    """In the order of registration."""
    hidden, heads, mlp, width = (
        a["hidden_size"],
        a["num_attention_heads"],
        "mlp",
        a["ffn_hidden_size"],
    )
    yield "input_layernorm", (hidden,), None
    if "kv_lora_rank" in a:
        yield "self_attention.linear_proj", (hidden, heads * 128), 1
        yield "self_attention.linear_q_down_proj", (1536, hidden), 0
        yield "self_attention.linear_q_up_proj", (heads * 192, 1536), 0
        yield "self_attention.linear_kv_down_proj", (576, hidden), 0
        yield "self_attention.linear_kv_up_proj", (heads * 256, 512), 0
        yield "self_attention.q_layernorm", (1536,), None
        yield "self_attention.kv_layernorm", (512,), None
    else:
        yield "self_attention.linear_proj", (hidden, hidden), 1
        yield "self_attention.linear_qkv", (3 * hidden, hidden), 0
    yield "pre_mlp_layernorm", (hidden,), None
    if "num_experts" in a and a["moe_layer_freq"][number]:
        experts, mlp, width = a["num_experts"], "mlp.shared_experts", a["moe_ffn_hidden_size"]
        yield "mlp.router", (experts, hidden), None
        yield "mlp.experts.experts.linear_fc1", (experts, 2 * width, hidden), 0
        yield "mlp.experts.experts.linear_fc2", (experts, hidden, width), 0
    yield f"{mlp}.linear_fc1", (2 * width, hidden), 0
    yield f"{mlp}.linear_fc2", (hidden, width), 1


def _blocks(a: dict[str, Any]) -> Iterator[list[Weight]]:
    table = (a["vocab_size"], a["hidden_size"])
    yield [("embedding.word_embeddings.weight", table, 0)]
    for n in range(a["num_layers"]):
        yield [(f"decoder.layers.{n}.{key}.weight", *rest) for key, *rest in _layer(a, n)]
    yield [("decoder.final_layernorm.weight", table[1:], None), ("output_layer.weight", table, 0)]


@lru_cache(8)
def _ones(shape: tuple[int, ...], dtype: torch.dtype) -> memoryview:
    return saved(torch.ones(shape, dtype=dtype))


def synthesized(a: dict[str, Any], *, has_data: bool) -> Path:
    """Every value is one; without data, the files are holes. Each block has a bucket."""
    folder = data_folder(f"megatron-{a['hidden_size']}")
    if (folder / ".metadata").exists():
        return folder
    tp, ep = (a.get(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "expert"))
    writer, ends = ChunkWriter(folder), {}

    def add(rank: int, key: str, at: list[int], sizes: list[int], dtype: torch.dtype) -> None:
        data = _ones(tuple(sizes), dtype) if has_data else math.prod(sizes) * dtype.itemsize + 1024
        writer.add(rank, key, at, sizes, dtype, data)

    for bucket, block in enumerate(reversed(list(_blocks(a)))):
        for key, shape, axis in reversed(block):
            is_expert = ".experts." in key
            count = shape[0] if is_expert else tp
            for piece in range(count):
                sizes = [n // count if i == axis else n for i, n in enumerate(shape)]
                rank = piece * ep // count if is_expert else piece
                if axis is not None or not piece:
                    at = [piece * n * (i == axis) for i, n in enumerate(sizes)]
                    add(rank, key, at, sizes, torch.bfloat16)
                chain = f"chained_{int(is_expert)}." if ep > 1 else ""
                for state in ("param", "exp_avg", "exp_avg_sq"):
                    flat, numel = _BUCKET.format(chain, rank, bucket, state), math.prod(sizes)
                    add(rank, flat, [ends.get(flat, 0)], [numel], torch.float32)
                    ends[flat] = ends.get(flat, 0) + numel
    group = {"max_lr": 1e-4, "lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "step": 3}
    optimizer = {"param_groups": [group | {"wd_mult": mult} for mult in (1.0, 0.0)]}
    common = {"args": argparse.Namespace(**a), "iteration": 3, "optimizer": optimizer}
    torch.save(common, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    writer.finish()
    return folder
