"""Conversion of large, wide and many-tensored checkpoints, and planning a trillion parameters.

python -m benchmarks.convert_scale [large] [wide] [frozen] [planning]
"""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.convert import CONVERT
from benchmarks.convert_support import lora_cases
from benchmarks.convert_support.patterned import are_shards_of, hollow, is_universal_of, patterned
from benchmarks.convert_support.trained import is_copy_of
from benchmarks.harness import SHARDMILL, Contender, compare, report, scratch_folder

MOST_OPEN_FILES = 256
MOST_DATA_KIB = 300_000
TINY = 1024


def capped(*arguments: object) -> str:
    command = shlex.join(map(str, [*CONVERT, *arguments]))
    return f"ulimit -n {MOST_OPEN_FILES}; ulimit -d {MOST_DATA_KIB}; {command}"


def to_universal(name: str, sizes: Sequence[int], tag: Path, out: Path) -> Contender:
    return Contender(name, capped(tag, out), lambda _: is_universal_of(sizes, out), [out])


def reshard(count: int, before: int, after: int, out: Path) -> Contender:
    tag, expected = (patterned([TINY] * count, ranks) for ranks in (before, after))
    command = capped(tag, out, "--format", "zero", "--dp", after)
    name = f"{before:,} to {after:,} ranks, {count:,} tensors"
    return Contender(name, command, lambda _: are_shards_of(expected, out, after), [out])


def large(out: Path) -> None:
    sizes = [1_100_000_000, *[2_500_000] * 100]  # the first is 4.1 GiB
    tag = patterned(sizes, 32)
    copying = Contender("cp -r", ["cp", "-r", tag, out], lambda _: is_copy_of(tag, out), [out])
    ours = to_universal("shardmill", sizes, tag, out)
    results = compare([copying, ours], 2, warm_up=False)
    report("16.2 GB, with tensors of 4.1 GiB", results, "cp -r")
    shutil.rmtree(tag)


def wide(out: Path) -> None:
    racing = []
    for count in (5_000, 20_000):
        for ranks in (256, 1024):
            name, sizes = f"{ranks:,} ranks, {count:,} tensors", [TINY] * count
            racing.append(to_universal(name, sizes, patterned(sizes, ranks), out))
        racing += [reshard(count, 1024, 256, out), reshard(count, 256, 1024, out)]
    report("Stage 3, tensors of 4 KiB", compare(racing, 2, warm_up=False), racing[0].name)


def _holds(folder: Path, expected: dict[str, torch.Tensor]) -> bool:
    found = {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
    return found.keys() == expected.keys() and all(
        torch.equal(found[name].float(), tensor.float()) for name, tensor in expected.items()
    )


def _has_fragments(tag: Path, ranks: int) -> bool:
    """Loading all would take minutes, so it looks at every 37th rank, from the last."""
    expected = lora_cases.pieces(lora_cases.tensors()[0], ranks)
    for rank in range(ranks - 1, -1, -37):
        found = torch.load(lora_cases.model_states_path(tag, rank))["frozen_param_fragments"]
        if not all(torch.equal(found[name], table[rank]) for name, table in expected.items()):
            return False
    return True


def lora_commands(ranks: int, other_ranks: int, out: Path) -> list[Contender]:
    tag, (base, trained) = lora_cases.lora_run(ranks), lora_cases.tensors()
    adapter = {name.replace(".default", ""): tensor for name, tensor in trained.items()}
    exported, only = out.with_name(f"adapter-{ranks}"), ["--format=hf", "--trainable-only"]
    subprocess.run([*CONVERT, tag, exported, *only], check=True, capture_output=True)
    conversions = {
        "--format=safetensors": lambda _: _holds(out, base | trained),
        " ".join(only): lambda _: _holds(out, adapter),
        "--format=hf --merge-lora": lambda _: _holds(out, dict(lora_cases.merged())),
        f"--format=zero --dp={other_ranks}": lambda _: _has_fragments(out, other_ranks),
    }
    count = sum(tensor.numel() for tensor in base.values())
    questions = {
        "inspect": (["inspect", tag], "frozen_parameters", count),
        "verify": (["verify", tag], "ok", True),
        "verify, with the adapter": (["verify", tag, exported], "ok", True),
    }
    return [
        Contender(options, capped(tag, out, *options.split()), check, [out])
        for options, check in conversions.items()
    ] + [
        Contender(
            name,
            [*SHARDMILL, *arguments, "--json"],
            lambda text, key=key, value=value: json.loads(text)["result"][key] == value,
        )
        for name, (arguments, key, value) in questions.items()
    ]


def frozen(out: Path) -> None:
    for ranks, other_ranks in ((256, 1024), (1024, 256)):
        results = compare(racing := lora_commands(ranks, other_ranks, out), 1, warm_up=False)
        report(f"LoRA, 705 frozen tensors on {ranks:,} ranks", results, racing[0].name)


def planning(out: Path) -> None:
    # 5,000 blocks, each of a large matrix, a small one and two vectors.
    sizes = [12_288 * 12_288, 12_288 * 4_096, 12_288, 12_288] * 5_000
    tag = hollow(out.with_name("trillion"), sizes, 1024)

    def check(stdout: str) -> bool:
        print(f"\n{stdout}")
        return json.loads(stdout)["bytes"] > 12 * sum(sizes) > 12e12

    command = [sys.executable, "-m", "benchmarks.convert_support.plan_only", tag, out]
    results = compare([Contender("plan", command, check)], rounds=1, warm_up=False)
    report("Planning 1T parameters on 1,024 ranks, and counting the requests", results, "plan")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, wide, frozen, planning)}
    with scratch_folder() as scratch:
        for chosen in sys.argv[1:] or parts:
            parts[chosen](scratch / "out")
