"""Conversion from MinIO to MinIO, beside a streamed copy and DeepSpeed's script.

python -m benchmarks.convert_blob [direct] [latency] [large] [dataset] [ranks]
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import obstore
import torch
from obstore.store import from_url

from benchmarks.convert import CONVERT, CPU
from benchmarks.convert_support import many_ranks, trained
from benchmarks.convert_support.blob_peers import copy
from benchmarks.harness import (
    SHARDMILL,
    Contender,
    compare,
    markdown_table,
    report,
    scratch_folder,
    spread,
)
from tests.support import services
from tests.support.datasets import write_flat
from tests.support.proxy import Proxy, proxy, proxy_process

PEERS = (sys.executable, "-m", "benchmarks.convert_support.blob_peers")
LATENCY, FAR_LATENCY = 0.03, 0.15
Check = Callable[[str], bool]


@dataclass
class Bench:
    minio: services.S3Service
    bucket: str
    scratch: Path

    @property
    def out(self) -> str:
        return f"{self.bucket}/out"

    def uploaded(self, tag: Path) -> str:
        if not obstore.list(from_url(url := f"{self.bucket}/{tag.name}")).collect():
            asyncio.run(copy(tag.as_uri(), url))
        return url

    def checked_by(self, is_right: Callable[[Path], bool]) -> Check:
        def check(_stdout: str) -> bool:
            (fetched := self.scratch / "fetched").mkdir()
            asyncio.run(copy(self.out, fetched.as_uri()))
            verdict, store = is_right(fetched), from_url(self.out)
            obstore.delete(store, [entry["path"] for entry in obstore.list(store).collect()])
            shutil.rmtree(fetched)
            return verdict

        return check

    def to_universal(self, port: int) -> list[Contender]:
        tag, env = trained.gpt2(2), self.minio.variables(port)
        ends = [self.uploaded(tag), self.out]
        copied = self.checked_by(partial(trained.is_copy_of, tag))
        converted = self.checked_by(partial(trained.is_universal_of, tag))
        return [
            Contender("streamed copy", [*PEERS, "copy", *ends], copied, env=env),
            Contender("shardmill", [*CONVERT, *ends], converted, env=env),
            Contender("download, convert, upload", [*PEERS, "convert", *ends], converted, env=env),
        ]


def direct(bench: Bench) -> None:
    *racing, slow = bench.to_universal(bench.minio.port)
    results = compare(racing)
    report("MinIO to MinIO", results, "streamed copy")
    (once,) = compare([slow], 1, warm_up=False).values()
    ratios = [once.median / seconds for seconds in results["shardmill"].seconds]
    print(
        f"{spread(ratios)} times as fast as going through ds_to_universal, which took "
        f"{once.median:.1f} s and {once.peak_rss_mb:,.0f} MB in one round.\n"
    )


def latency(bench: Bench) -> None:
    with proxy_process(bench.minio.port, latency=LATENCY) as port:
        results = compare(bench.to_universal(port)[:2])
    report(f"With {LATENCY * 1000:.0f} ms a request", results, "streamed copy")


def _by_workers(bench: Bench, title: str, command: list[object], check: Check) -> None:
    """On a far store, so that the workers wait for it and not for each other's CPU."""
    with proxy_process(bench.minio.port, latency=FAR_LATENCY) as port:
        env = bench.minio.variables(port)
        racing = [
            Contender(f"--workers {n}", [*command, "--workers", n], check, env=env) for n in (1, 4)
        ]
        results = compare(racing, 1, warm_up=False)
    report(f"{title}, with {FAR_LATENCY * 1000:.0f} ms a request", results, "--workers 1")


def large(bench: Bench) -> None:
    tag = trained.gpt2(2)
    check = bench.checked_by(lambda folder: trained.is_export_of(tag, folder, torch.float32))
    command = [*CONVERT, bench.uploaded(tag), bench.out, "--format=safetensors"]
    _by_workers(bench, "One file of 498 MB", command, check)


def dataset(bench: Bench) -> None:
    halves = np.random.default_rng(0).integers(0, 1 << 16, (2, 125_000, 1000), "<u2")
    for number, rows in enumerate(halves):
        write_flat(bench.scratch / f"pairs/{number}", rows.ravel(), [1000] * len(rows))
    check = bench.checked_by(lambda folder: (folder / "all.bin").read_bytes() == halves.tobytes())
    command = [*SHARDMILL, "merge", bench.uploaded(bench.scratch / "pairs"), f"{bench.out}/all"]
    _by_workers(bench, "A merge into one .bin of 500 MB", command, check)


def ranks(bench: Bench) -> None:
    cases: dict[str, Callable[[Path], bool]] = {
        "--format safetensors": many_ranks.is_safetensors,
        "--format zero --stage 2 --dp 4": partial(many_ranks.is_stage2, ranks=4),
        "--format zero --stage 2 --dp 256": partial(many_ranks.is_stage2, ranks=256),
    }
    source, rows = bench.uploaded(many_ranks.gpt2_on_many_ranks()), []
    for flags, is_right in cases.items():
        command = [*CONVERT, source, bench.out, "--json", *flags.split()]
        with proxy(bench.minio.port) as counting:
            env = bench.minio.variables(counting.port)
            dry_run = [*command, "--dry-run"]
            subprocess.run(dry_run, env=os.environ | env, check=True, capture_output=True)
            planning = _take_reads(counting, source)
            racing = [Contender(flags, command, bench.checked_by(is_right), env=env)]
            (found,) = compare(racing, 1, warm_up=False).values()
        reads = _take_reads(counting, source) / len(found.seconds) - planning
        read = json.loads(found.stdout[0])["result"]["stats"]["bytes_read"] / 1e6
        rows.append(
            [f"`{flags}`", *(f"{n:,.0f}" for n in (planning, reads, read, found.peak_rss_mb))]
        )
    title = "GPT-2 124M (1,493 MB), from stage 3 on 256 ranks"
    header = [title, "Reads to plan", "Reads to convert", "MB read", "Peak MB (RSS)"]
    print(markdown_table(header, rows), end="\n\n")


def _take_reads(counting: Proxy, source: str) -> int:
    lines, counting.requests = counting.requests, []
    return sum(line.startswith(f"GET /{source.removeprefix('s3://')}/") for line in lines)


PARTS = {part.__name__: part for part in (direct, latency, large, dataset, ranks)}


def main(parts: list[str]) -> None:
    chosen = [PARTS[name] for name in parts]
    with services.hermetic_cloud(), scratch_folder() as scratch, services.minio(scratch) as minio:
        # shardmill signs no bodies over TLS or loopback, so the peers are spared that too.
        os.environ.update(minio.variables(), AWS_UNSIGNED_PAYLOAD="true", **CPU)
        bench = Bench(minio, minio.new_bucket(), scratch)
        for part in chosen:
            part(bench)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
