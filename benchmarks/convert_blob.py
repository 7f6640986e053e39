"""Conversion from MinIO to MinIO, beside a streamed copy and DeepSpeed's script.

python -m benchmarks.convert_blob [direct] [latency] [batches]
"""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import obstore
from obstore.store import from_url

from benchmarks.convert import CONVERT, CPU
from benchmarks.convert_support import trained
from benchmarks.convert_support.blob_peers import copy
from benchmarks.harness import Contender, compare, report, scratch_folder, spread
from tests.support import services
from tests.support.proxy import proxy_process

SUPPORT = "benchmarks.convert_support"
LATENCY = 0.03


def contenders(part: str, bucket: str, scratch: Path, env: dict[str, str]) -> list[Contender]:
    tag, source, out = trained.gpt2(2), f"{bucket}/tag", f"{bucket}/out"

    def checked_by(is_right: Callable[[Path, Path], bool]) -> Callable[[str], bool]:
        def check(_stdout: str) -> bool:
            (fetched := scratch / "fetched").mkdir()
            asyncio.run(copy(out, fetched.as_uri()))
            verdict, store = is_right(tag, fetched), from_url(out)
            obstore.delete(store, [entry["path"] for entry in obstore.list(store).collect()])
            shutil.rmtree(fetched)
            return verdict

        return check

    converted = checked_by(trained.is_universal_of)
    if part == "batches":
        command = [sys.executable, "-m", f"{SUPPORT}.in_batches"]
        arguments = ["convert", source, out, "--workers", 8]
        return [
            Contender(mode, [*command, mode, *arguments], converted, env=env)
            for mode in ("flowing", "batches")
        ]
    peers = [sys.executable, "-m", f"{SUPPORT}.blob_peers"]
    copied = checked_by(trained.is_copy_of)
    found = [
        Contender("streamed copy", [*peers, "copy", source, out], copied, env=env),
        Contender("shardmill", [*CONVERT, source, out], converted, env=env),
    ]
    if part == "direct":
        subprocess.run([*CONVERT, source, whole := f"{bucket}/universal", "--quiet"], check=True)
        found += [
            Contender(name, [*peers, mode, origin, out], check, env=env)
            for name, mode, origin, check in [
                ("streamed copy of the output", "copy", whole, converted),
                ("UploadPartCopy, and a read for the CRCs", "parts", source, copied),
                ("download, ds_to_universal, upload", "convert", source, converted),
            ]
        ]
    return found


def main(parts: list[str]) -> None:
    with services.hermetic_cloud(), scratch_folder() as scratch, services.minio(scratch) as minio:
        # shardmill signs no bodies over TLS or loopback, so the peers are spared that too.
        os.environ.update(minio.variables(), AWS_UNSIGNED_PAYLOAD="true", **CPU)
        bucket = minio.new_bucket()
        asyncio.run(copy(trained.gpt2(2).as_uri(), f"{bucket}/tag"))
        for part in parts:
            is_direct = part == "direct"
            link = (
                nullcontext(minio.port) if is_direct else proxy_process(minio.port, latency=LATENCY)
            )
            with link as port:
                racing = contenders(part, bucket, scratch, minio.variables(port))
                results = compare(racing, warm_up=part != "batches")
            title = "MinIO to MinIO" if is_direct else f"With {LATENCY * 1000:.0f} ms a request"
            report(title, results, racing[0].name)
            if is_direct:
                ratios = results[racing[-1].name].ratios_to(results["shardmill"])
                print(f"{spread(ratios)} times as fast as going through ds_to_universal.\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["direct", "latency", "batches"])
