"""A 7B model's bf16 weights, from FSDP and from Megatron to Hugging Face, in 512 MB.

python -m benchmarks.convert_7b [fsdp] [megatron] [--layers 32]

It needs 27 GB of disk. The cap is `ulimit -d`, which holds for each process and leaves out the page
cache, so the sum over shardmill's processes is checked too. Every run starts with a cold source.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

from benchmarks.convert import CONVERT
from benchmarks.convert_fsdp import MERGE_WEIGHTS
from benchmarks.convert_megatron import LOAD_AND_SAVE, size_of
from benchmarks.convert_support.llama_7b import Llama
from benchmarks.harness import Contender, compare, report, scratch_folder

CAP_MB = 512


def capped(command: Sequence[object], most_bytes: int = CAP_MB * 10**6) -> str:
    return f"ulimit -d {most_bytes // 1024}; exec {shlex.join(map(str, command))}"


def is_same(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compares eight bytes at a time, which is several times as fast."""
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return is_alike and torch.equal(found.view(torch.int64), expected.view(torch.int64))


def holds(out: Path, model: Llama) -> bool:
    same = {}
    for path in out.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            same |= {n: is_same(file.get_tensor(n), model.weights[n]) for n in file.keys()}  # noqa: SIM118
    return same == dict.fromkeys(model.weights, True)


def holds_stacks(out: Path, model: Llama) -> bool:
    with safe_open(out / "model.safetensors", "pt") as file:
        stacks = model.as_megatron()
        return all(is_same(file.get_slice(key)[(*at, ...)], own) for key, at, own, _ in stacks)


def race(
    source: Path, out: Path, model: Llama, peer: str, command: list, check: Callable[[], bool]
) -> None:
    def evict() -> None:
        os.sync()
        for path in source.iterdir():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def prepare_peer() -> None:
        evict()
        out.mkdir()

    size, theirs = size_of(source), capped(command)
    out.mkdir()
    trial = subprocess.run(["sh", "-c", theirs], capture_output=True, text=True, check=False)
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2][:200] or f"status {trial.returncode}"
        print(f"{peer} fails in {CAP_MB} MB: {cause}\n")
        # Still within the machine's memory, so that it fails before anything else does.
        peer, theirs = f"{peer}, uncapped", capped(command, psutil.virtual_memory().available)
    shutil.rmtree(out)
    ours = capped([*CONVERT, source, out, "--format", "hf"])
    copying = capped(["cp", "-r", source, out])
    racing = [
        Contender(peer, theirs, lambda _: check(), [out], prepare_peer),
        Contender("shardmill", ours, lambda _: holds(out, model), [out], evict),
        Contender("cp -r", copying, lambda _: size_of(out) == size, [out], evict),
    ]
    results = compare(racing, 1, warm_up=False)
    report(f"{size / 1e9:.1f} GB from {source.name}", results, "cp -r")
    if results["shardmill"].peak_rss_mb > CAP_MB:
        raise RuntimeError(f"shardmill's processes together held over {CAP_MB} MB")
    shutil.rmtree(source)


def fsdp(model: Llama, out: Path) -> None:
    model.save_fsdp(source := out.with_name("FSDP"))
    command = [*MERGE_WEIGHTS, source, out]
    race(source, out, model, "accelerate merge-weights", command, lambda: holds(out, model))


def megatron(model: Llama, out: Path) -> None:
    model.save_megatron(source := out.with_name("Megatron"))
    command = [sys.executable, "-c", LOAD_AND_SAVE, source, out]
    race(source, out, model, "dcp.load and save_file", command, lambda: holds_stacks(out, model))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fsdp, megatron)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--layers", type=int, default=32, help="each takes 0.4 GB")
    arguments = parser.parse_args()
    llama = Llama(arguments.layers)
    with scratch_folder() as scratch:
        for chosen in arguments.parts or parts:
            parts[chosen](llama, scratch / "out")
