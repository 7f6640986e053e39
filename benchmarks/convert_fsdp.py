"""Conversion of FSDP's checkpoints, beside `cp -r`, torch's converter and Accelerate's.

python -m benchmarks.convert_fsdp [universal] [weights] [memory] [wide] [transposed]
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.convert import CONVERT
from benchmarks.convert_support import trained
from benchmarks.convert_support.fsdp_cases import Shapes, rows_of, smol, synthesized
from benchmarks.harness import Contender, compare, report, scratch_folder

TO_TORCH_SAVE = (
    "import sys; from torch.distributed.checkpoint.format_utils import dcp_to_torch_save as f; "
    "[f(f'{sys.argv[1]}/{name}', f'{sys.argv[2]}/{name}.pt') for name in sys.argv[3:]]"
)
MERGE_WEIGHTS = (sys.executable, "-m", "accelerate.commands.accelerate_cli", "merge-weights")
PARTS = ("pytorch_model_fsdp_0", "optimizer_0")
TIED = "lm_head.weight"


def holds(saved: Path, find, states: tuple[str, ...]) -> bool:
    with safe_open(saved.parents[1] / "truth.safetensors", "pt") as file:
        keys = [key.split("/") for key in file.keys() if "/" in key]  # noqa: SIM118
        return all(
            torch.equal(find(name, state), file.get_tensor(f"{name}/{state}"))
            for name, state in keys
            if state in states and name != TIED
        )


def universal(out: Path) -> None:
    saved, states = smol(), ("fp32", "exp_avg", "exp_avg_sq")

    def in_universal(name: str, state: str) -> torch.Tensor:
        return torch.load(out / f"zero/{name}/{state}.pt", mmap=True, weights_only=False)["param"]

    def is_torch_save(_stdout: str) -> bool:
        model, optimizer = (torch.load(out / f"{name}.pt", mmap=True) for name in PARTS)
        moments = optimizer["optimizer"]["state"]
        return holds(saved, lambda n, s: moments[n].get(s, model["model"][n]), states)

    theirs = [sys.executable, "-c", TO_TORCH_SAVE, saved, out, *PARTS]
    racing = [
        Contender(
            "cp -r",
            ["cp", "-r", saved, out],
            lambda _: all(trained.is_copy_of(saved / name, out / name) for name in PARTS),
            [out],
        ),
        Contender(
            "shardmill", [*CONVERT, saved, out], lambda _: holds(saved, in_universal, states), [out]
        ),
        Contender("dcp_to_torch_save", theirs, is_torch_save, [out], before=out.mkdir),
    ]
    report("135M with Adam, 2 ranks, to universal", compare(racing, 5, source=saved), "cp -r")


def weights(out: Path) -> None:
    saved = smol()

    def check(_stdout: str) -> bool:
        with safe_open(out / "model.safetensors", "pt") as file:
            return holds(saved, lambda name, _: file.get_tensor(name), ("fp32",))

    racing = [
        Contender("shardmill", [*CONVERT, saved, out, "--format", "safetensors"], check, [out]),
        Contender(
            "accelerate merge-weights", [*MERGE_WEIGHTS, saved / PARTS[0], out], check, [out]
        ),
    ]
    report("Its weights, to safetensors", compare(racing, 5, source=saved), "shardmill")


def export(name: str, shapes: Shapes, ranks: int, out: Path) -> Contender:
    def check(stdout: str) -> bool:
        stats = json.loads(stdout)["result"]["stats"]
        print(f"{name}: {stats['requests']:,} requests, {stats['bytes_read']:,} bytes read")
        expected = {shape: rows_of(shape, 0, 1) for shape in set(shapes.values())}
        with safe_open(out / "model.safetensors", "pt") as file:
            return all(torch.equal(file.get_tensor(n), expected[s]) for n, s in shapes.items())

    options = ["--format", "safetensors", "--max-shard-size", "100GB", "--json"]
    return Contender(name, [*CONVERT, synthesized(shapes, ranks), out, *options], check, [out])


def memory(out: Path) -> None:
    """Ten times the size, as a larger model has it: in wider tensors and in more of them."""
    sizes = {"1.7 GB": (400, (2048, 512)), "17 GB": (1000, (4096, 1024))}
    cases = {n: {f"{i}.weight": shape for i in range(count)} for n, (count, shape) in sizes.items()}
    racing = [export(name, shapes, 2, out) for name, shapes in cases.items()]
    report("2 ranks, to safetensors", compare(racing, 1, warm_up=False), racing[0].name)
    for shapes in cases.values():
        shutil.rmtree(synthesized(shapes, 2))


def wide(out: Path) -> None:
    racing = []
    for ranks in (128, 256, 512):
        shapes = {f"layers.{number}.weight": (ranks, 256) for number in range(1000)}
        racing.append(export(f"{ranks} ranks", shapes, ranks, out))
    report("1,000 tensors, chunks of 1 KiB", compare(racing, 1, warm_up=False), racing[0].name)


def transposed(out: Path) -> None:
    tensor, racing = torch.rand(6000, 6000).t(), []

    def check(_stdout: str) -> bool:
        with safe_open(out / "model.safetensors", "pt") as file:
            return torch.equal(file.get_tensor("weight"), tensor)

    for name, saved in (("contiguous", tensor.contiguous()), ("transposed", tensor)):
        torch.save({"weight": saved}, file := out.with_name(f"{name}.pt"))
        command = [*CONVERT, file, out, "--format", "safetensors"]
        racing.append(Contender(name, command, check, [out]))
    report("A matrix of 6,000 x 6,000", compare(racing, 5), "contiguous")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (universal, weights, memory, wide, transposed)}
    with scratch_folder() as scratch:
        for chosen in sys.argv[1:] or parts:
            parts[chosen](scratch / "out")
