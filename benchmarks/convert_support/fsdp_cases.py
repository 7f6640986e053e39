"""DCP checkpoints: one that live FSDP saved, and synthesized ones of any size and width."""

import json
import math
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from benchmarks.convert_support.dcp_files import ChunkWriter, saved
from benchmarks.harness import data_folder

_MAKE = Path(__file__).parents[2] / "tests/live/make_fsdp.py"
_SMOL = {
    "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    "initializer_range": 0.02,
}  # fmt: skip
Shapes = Mapping[str, tuple[int, ...]]


def smol() -> Path:
    """The `checkpoint-N` of a model of SmolLM2-135M's shape, with Adam, on 2 ranks."""
    folder = data_folder() / "smol-fsdp2"
    if not (folder / "truth.safetensors").exists():
        options = ["--writer=trainer", "--dp=2", "--shape", json.dumps(_SMOL)]
        subprocess.run([sys.executable, _MAKE, folder, *options], check=True, capture_output=True)
    return folder / "checkpoint/checkpoint-3"


def rows_of(shape: tuple[int, ...], rank: int, ranks: int) -> torch.Tensor:
    """Each element is its own row-major position, as far as a float can count."""
    count = math.prod(shape) // ranks
    positions = torch.arange(rank * count, (rank + 1) * count, dtype=torch.int32)
    return positions.remainder_(1 << 24).float().view(-1, *shape[1:])


def synthesized(shapes: Shapes, ranks: int) -> Path:
    """Weights cut into rows. `ranks` must divide the rows of each."""
    folder = data_folder(f"dcp-{len(shapes)}-{sum(map(math.prod, shapes.values()))}-{ranks}")
    if (folder / ".metadata").exists():
        return folder
    writer = ChunkWriter(folder)
    for rank in range(ranks):
        chunks = {shape: saved(rows_of(shape, rank, ranks)) for shape in set(shapes.values())}
        for name, shape in shapes.items():
            sizes = (shape[0] // ranks, *shape[1:])
            offsets = [rank * sizes[0], *[0] * (len(shape) - 1)]
            writer.add(rank, f"model.{name}", offsets, sizes, torch.float32, chunks[shape])
    writer.finish(is_nested=True)
    return folder
