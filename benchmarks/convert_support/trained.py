"""Checkpoints that a live engine saved, and checks of outputs against what it held."""

import filecmp
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.harness import data_folder

_MAKE = Path(__file__).parents[2] / "tests/live/make_checkpoint.py"


def _saved(name: str, options: str) -> Path:
    folder = data_folder() / name
    if not (folder / "truth.safetensors").exists():
        command = [sys.executable, _MAKE, "save", folder, "--steps=1", "--next-steps=0"]
        subprocess.run([*command, *options.split()], check=True, capture_output=True)
    return folder / "checkpoint/global_step1"


def gpt2(stage: int) -> Path:
    """The tag folder of GPT-2 124M with Adam, on 4 ranks."""
    sizes = "--tied --hidden 768 --layers 12 --vocab 50257"
    return _saved(f"gpt2-z{stage}", f"--model gpt2 {sizes} --stage {stage} --dp 4")


def tensor_parallel_llama() -> Path:
    """About 110M parameters, in 2 slices."""
    sizes = "--hidden 1024 --layers 10 --vocab 8192"
    return _saved("llama-tp2", f"--model llama {sizes} --stage 2 --dp 1 --tp 2")


def _truth(tag: Path, only: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(tag.parents[1] / "truth.safetensors", "pt") as file:
        yield from ((key, file.get_tensor(key)) for key in file.keys() if key.endswith(only))  # noqa: SIM118


def is_universal_of(tag: Path, folder: Path) -> bool:
    for key, expected in _truth(tag):
        saved = torch.load(folder / f"zero/{key}.pt", mmap=True, weights_only=False)
        found = saved["param"] if isinstance(saved, dict) else saved
        if not torch.equal(found.flatten(), expected.flatten()):
            return False
    return True


def is_export_of(tag: Path, folder: Path, dtype: torch.dtype) -> bool:
    with safe_open(folder / "model.safetensors", "pt") as file:
        return all(
            torch.equal(file.get_tensor(key.removesuffix("/fp32")), expected.to(dtype))
            for key, expected in _truth(tag, "/fp32")
        )


def is_copy_of(tag: Path, folder: Path) -> bool:
    return all(filecmp.cmp(path, folder / path.name, shallow=False) for path in tag.iterdir())
