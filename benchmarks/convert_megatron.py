"""Conversion into and out of Megatron, beside `cp -r` and a script that loads with DCP.

python -m benchmarks.convert_megatron [run] [weights] [memory] [planning]
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.convert import CONVERT, SHARDMILL
from benchmarks.convert_support.megatron_cases import (
    DEEPSEEK_V3,
    LARGE_LLAMA,
    saved_llama,
    synthesized,
)
from benchmarks.harness import Contender, compare, report, scratch_folder

VERIFY = [*SHARDMILL, "verify"]
LOAD_AND_SAVE = """
import sys, torch, torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
items = dcp.FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata
tensors = {
    key: torch.empty(item.size, dtype=item.properties.dtype)
    for key, item in items.items() if hasattr(item, "size") and "optimizer" not in key
}
dcp.load(tensors, checkpoint_id=sys.argv[1])
save_file(tensors, sys.argv[2] + "/model.safetensors")
"""


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def copy(source: Path, out: Path) -> Contender:
    return Contender(
        "cp -r", ["cp", "-r", source, out], lambda _: size_of(out) == size_of(source), [out]
    )


def conversion(source: Path, out: Path, format: str, *options: object) -> Contender:
    def check(_stdout: str) -> bool:
        return not subprocess.run([*VERIFY, source, out], capture_output=True).returncode

    command = [*CONVERT, source, out, "--format", format, *options]
    return Contender(f"to {format}", command, check, [out])


def converted(format: str, out: Path) -> Path:
    if not (folder := out.with_name(format)).exists():
        command = [*CONVERT, saved_llama(), folder, "--format", format]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def run(out: Path) -> None:
    saved, dcp = saved_llama(), converted("dcp", out)
    racing = [copy(saved, out), *(conversion(saved, out, f) for f in ("dcp", "megatron"))]
    report("Megatron, 120M with Adam", compare(racing, 5, source=saved), "cp -r")
    racing = [copy(dcp, out), conversion(dcp, out, "megatron", "--model", converted("hf", out))]
    report("The same from FSDP", compare(racing, 5, source=dcp), "cp -r")


def weights(out: Path) -> None:
    saved, model = saved_llama(), converted("hf", out)

    def has_the_head(_stdout: str) -> bool:
        with (
            safe_open(out / "model.safetensors", "pt") as theirs,
            safe_open(model / "model.safetensors", "pt") as ours,
        ):
            head = ours.get_tensor("lm_head.weight")
            return torch.equal(theirs.get_tensor("output_layer.weight")[: len(head)], head)

    script = [sys.executable, "-c", LOAD_AND_SAVE, saved / "iter_0000003", out]
    racing = [
        copy(model, out),
        conversion(saved, out, "hf"),
        conversion(model, out, "megatron"),
        Contender("dcp.load and save_file", script, has_the_head, [out], before=out.mkdir),
    ]
    report("Its weights", compare(racing, 5, source=saved), "cp -r")


def memory(out: Path) -> None:
    saved = synthesized(LARGE_LLAMA, has_data=True)
    racing = [conversion(saved, out, format) for format in ("dcp", "megatron", "hf")]
    report(f"{size_of(saved) / 1e9:.0f} GB", compare(racing, 1, warm_up=False), "to dcp")
    shutil.rmtree(saved)


def planning(out: Path) -> None:
    saved = synthesized(DEEPSEEK_V3, has_data=False)

    def plan(format: str) -> Contender:
        command = [*CONVERT, saved, out, "--format", format, "--dry-run", "--json"]
        return Contender(
            f"to {format}", command, lambda text: json.loads(text)["result"]["bytes"] > 1e12
        )

    racing = [plan(format) for format in ("hf", "dcp", "megatron")]
    report("Planning DeepSeek-V3", compare(racing, 1, warm_up=False), "to hf")
    shutil.rmtree(saved)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (run, weights, memory, planning)}
    with scratch_folder() as scratch:
        for chosen in sys.argv[1:] or parts:
            parts[chosen](scratch / "out")
