"""`TokenLoader`: its cost beside a bare numpy gather and fms-fsdp, its waits, and its memory.

    python -m benchmarks.loader [throughput] [waiting] [steadiness] [memory]

fms-fsdp is not on PyPI. To include it, set FMS_FSDP_CHECKOUT to a clone of its repository.
"""

import asyncio
import json
import os
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks._tokens import token_dataset
from benchmarks.harness import Contender, compare, markdown_table, scratch_folder, spread
from shardmill.loader import TokenLoader
from shardmill_workers.formats.indexed import IndexWriter

SEQ_LEN = 2048
STEP_SECONDS = 0.05

GATHER = "numpy memmap gather"
RUNS = {
    GATHER: ("gather", 10**9),
    "TokenLoader, no workers": ("inline", 10**9),
    "TokenLoader, 2 workers": ("workers", 10**9),
    "TokenLoader, beyond the 16 GiB that it maps": ("unmapped", 5 * 10**8),
    "TokenLoader, with document boundaries": ("documents", 5 * 10**8),
    "fms-fsdp, 1 worker": ("fms-fsdp", 5 * 10**6),
}


def dataset() -> str:
    return token_dataset(1_000_000, 128)


def rate(stdout: str) -> float:
    return float(json.loads(stdout.splitlines()[-1])) / 1e6


def throughput() -> None:
    command = [sys.executable, "-m", "benchmarks.loader_peers.throughput"]
    contenders = [
        Contender(name, [*command, who, dataset(), SEQ_LEN, 8, tokens], rate)
        for name, (who, tokens) in RUNS.items()
    ]
    runs = compare(contenders[:-1], warm_up=False)  # each warms itself up
    if "FMS_FSDP_CHECKOUT" in os.environ:
        runs |= compare(contenders[-1:], 1, warm_up=False)  # it takes a minute to fill its buffer
    rates = {name: list(map(rate, run.stdout)) for name, run in runs.items()}
    header = [f"Batches of 8 x {SEQ_LEN:,}", "Million tokens / CPU second", "Of the gather's"]
    rows = [
        [name, spread(found, 1), spread(np.divide(found, rates[GATHER]).tolist(), 3)]
        for name, found in rates.items()
    ]
    print(markdown_table(header, rows))
    if len(runs) < len(RUNS):
        print("fms-fsdp was not run: FMS_FSDP_CHECKOUT is not set.")


def spin(seconds: float) -> None:
    """A step that holds the GIL throughout, which is the worst for a loader's threads."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def waited(size: int, step: Callable[[float], None]) -> str:
    waits = []
    with scratch_folder() as folder:
        options = {"num_workers": 2, "checkpoint_dir": folder, "checkpoint_interval": 10}
        with TokenLoader(dataset(), SEQ_LEN, size, **options) as loader:
            batch = next(loader)
            for _ in range(100):
                step(STEP_SECONDS)
                started = time.perf_counter()
                batch = next(loader)  # freeing the batch before it counts too
                waits.append(time.perf_counter() - started)
    assert batch["labels"].shape == (size, SEQ_LEN)
    return f"{statistics.mean(waits) / STEP_SECONDS:.2%}"


def waiting() -> None:
    header = ["Share of a 50 ms step spent in `next`", "The step sleeps", "The step holds the GIL"]
    rows = [
        [f"{size} x {SEQ_LEN:,} tokens a rank", waited(size, time.sleep), waited(size, spin)]
        for size in (8, 64, 512)
    ]
    print(markdown_table(header, rows))


def steadiness() -> None:
    micros = []
    with TokenLoader(dataset(), SEQ_LEN, 8, num_workers=2) as loader:
        next(loader)
        for _ in range(5):
            started = time.perf_counter()
            deque(islice(loader, 20_000), 0)
            micros.append(f"{(time.perf_counter() - started) / 20_000 * 1e6:.0f}")
    print(f"Microseconds a batch, in each fifth of 100,000 batches: {', '.join(micros)}.")


async def write_holes(prefix: str, tokens: int) -> None:
    """A dataset of any size whose `.bin` takes no space."""
    sizes = np.full(tokens >> 20, 1 << 20)
    async with IndexWriter(f"{prefix}.idx", "uint16", "megatron", len(sizes), 1) as index:
        await index.write_sizes(sizes)
        await index.write_offsets(sizes)
        await index.write_boundaries(np.array([0, len(sizes)]))
    with open(f"{prefix}.bin", "wb") as data:
        data.truncate(2 * tokens)


def memory() -> None:
    rows = []
    with scratch_folder() as folder:
        for gibibytes in (1, 16, 4096):
            asyncio.run(write_holes(f"{folder}/d", gibibytes << 29))
            started = time.perf_counter()
            with TokenLoader(f"{folder}/d", SEQ_LEN, 8, num_workers=1) as loader:
                next(loader)
                seconds = time.perf_counter() - started
                deque(islice(loader, 2000), 0)
                (worker,) = psutil.Process().children()
                status = Path(f"/proc/{worker.pid}/status").read_text()
            held = sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", status))) * 1024
            rows.append([f"{gibibytes:,} GiB", f"{seconds:.2f}", f"{held / 1e6:.0f}"])
    header = ["Dataset", "Seconds to the first batch", "A worker's MB, with page tables"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, waiting, steadiness, memory)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
