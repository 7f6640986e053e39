"""Conversion on a local disk, beside `cp -r` and DeepSpeed's scripts.

python -m benchmarks.convert [start] [z2] [z3] [weights] [tp]
"""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.convert_support import trained
from benchmarks.convert_support.blob_peers import PEER_TO_UNIVERSAL
from benchmarks.convert_support.plot import bar_chart
from benchmarks.harness import (
    SHARDMILL,
    Contender,
    compare,
    data_folder,
    report,
    scratch_folder,
    spread,
)

CPU = {"DS_ACCELERATOR": "cpu"}
CONVERT = (*SHARDMILL, "convert", "--workers", "2")
PEER_TO_WEIGHTS = (
    "import sys, torch; from deepspeed.utils.zero_to_fp32 import "
    "convert_zero_checkpoint_to_state_dict as convert; "
    "convert(*sys.argv[1:3], getattr(torch, sys.argv[3]), safe_serialization=True)"
)


def to_universal(tag: Path, out: Path) -> list[Contender]:
    def check(_stdout: str) -> bool:
        return trained.is_universal_of(tag, out)

    flags = ["--input_folder", tag, "--output_folder", out, "--inject_missing_state"]
    return [
        Contender("cp -r", ["cp", "-r", tag, out], lambda _: trained.is_copy_of(tag, out), [out]),
        Contender("shardmill", [*CONVERT, tag, out], check, [out]),
        Contender("ds_to_universal", [*PEER_TO_UNIVERSAL, *flags], check, [out], env=CPU),
    ]


def planning(tag: Path, out: Path) -> list[Contender]:
    ours, theirs = [*CONVERT, tag, out, "--dry-run"], [*PEER_TO_UNIVERSAL, "--help"]
    return [
        Contender("shardmill --dry-run", ours, lambda said: f"{out}/zero/" in said),
        Contender("ds_to_universal --help", theirs, lambda said: "--input_folder" in said, env=CPU),
    ]


def reshard(tag: Path, out: Path) -> Contender:
    checked = out.with_name("checked")

    def check(_stdout: str) -> bool:
        subprocess.run([*CONVERT, out, checked], check=True, capture_output=True)
        return trained.is_universal_of(tag, checked)

    command = [*CONVERT, tag, out, "--format", "zero", "--dp", 3]
    return Contender("shardmill, reshard to 3 ranks", command, check, [out, checked])


def to_weights(tag: Path, out: Path, dtype: str, flag: str) -> list[Contender]:
    def check(_stdout: str) -> bool:
        return trained.is_export_of(tag, out, getattr(torch, dtype))

    ours = [*CONVERT, tag, out, "--format", "safetensors", "--dtype", flag]
    theirs = [sys.executable, "-c", PEER_TO_WEIGHTS, tag.parent, out, dtype]
    return [
        Contender("shardmill", ours, check, [out]),
        Contender("zero_to_fp32", theirs, check, [out], env=CPU),
    ]


def main(parts: list[str]) -> None:
    with scratch_folder() as scratch:
        out = scratch / "out"
        if "start" in parts:
            results = compare(planning(trained.gpt2(2), out), 5)
            report("GPT-2 124M, starting and planning", results, "shardmill --dry-run")
        for stage in (2, 3):
            if f"z{stage}" in parts:
                tag = trained.gpt2(stage)
                results = compare([*to_universal(tag, out), reshard(tag, out)], 5, source=tag)
                report(f"GPT-2 124M, stage {stage}, to universal", results, "cp -r")
                ratios = results["ds_to_universal"].ratios_to(results["shardmill"])
                print(f"{spread(ratios)} times as fast as ds_to_universal.\n")
                (data_folder() / f"convert-z{stage}.svg").write_text(bar_chart([*results.values()]))
        for dtype, flag in (("float32", "fp32"), ("bfloat16", "bf16")) * ("weights" in parts):
            tag = trained.gpt2(2)
            results = compare(to_weights(tag, out, dtype, flag), source=tag)
            report(f"GPT-2 124M, stage 2, to safetensors in {flag}", results, "shardmill")
        if "tp" in parts:
            tag = trained.tensor_parallel_llama()
            results = compare(to_universal(tag, out), source=tag)
            report("Llama, 2 tensor-parallel slices, to universal", results, "shardmill")


if __name__ == "__main__":
    main(sys.argv[1:] or ["start", "z2", "z3", "weights", "tp"])
