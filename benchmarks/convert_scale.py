"""Conversion of large, wide and many-tensored checkpoints, and planning a trillion parameters.

python -m benchmarks.convert_scale [large] [wide] [planning]
"""

import json
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.convert import CONVERT
from benchmarks.convert_support.patterned import are_shards_of, hollow, is_universal_of, patterned
from benchmarks.convert_support.trained import is_copy_of
from benchmarks.harness import Contender, compare, report, scratch_folder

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


def planning(scratch: Path) -> None:
    # 5,000 blocks, each of a large matrix, a small one and two vectors.
    sizes = [12_288 * 12_288, 12_288 * 4_096, 12_288, 12_288] * 5_000
    tag = hollow(scratch / "trillion", sizes, 1024)

    def check(stdout: str) -> bool:
        print(f"\n{stdout}")
        return json.loads(stdout)["bytes"] > 12 * sum(sizes) > 12e12

    command = [sys.executable, "-m", "benchmarks.convert_support.plan_only", tag, scratch / "out"]
    results = compare([Contender("plan", command, check)], rounds=1, warm_up=False)
    report("Planning 1T parameters on 1,024 ranks, and counting the requests", results, "plan")


if __name__ == "__main__":
    with scratch_folder() as folder:
        for part in sys.argv[1:] or ["large", "wide", "planning"]:
            {"large": large, "wide": wide, "planning": planning}[part](
                folder if part == "planning" else folder / "out"
            )
