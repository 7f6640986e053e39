"""Ray against the process pool, and two nodes against one when the network is the limit.

python -m benchmarks.cluster [overhead] [scaling]
"""

import sys
import zlib
from contextlib import ExitStack
from pathlib import Path

from benchmarks.convert_support.trained import gpt2
from benchmarks.harness import (
    SHARDMILL,
    Contender,
    compare,
    markdown_table,
    report,
    scratch_folder,
    spread,
)
from shardmill_workers.engines.limits import default_workers
from tests.ray.cluster import ray_cluster
from tests.ray.isolation import is_isolated, run_isolated
from tests.support import services
from tests.support.daemon import Daemon
from tests.support.files import upload
from tests.support.proxy import proxy_process

NODE_BYTES_PER_SECOND = 50e6


def same_every_time(describe):
    seen = []

    def check(_stdout: str) -> bool:
        seen.append(describe())
        return bool(seen[0]) and seen[-1] == seen[0]

    return check


def checksums(folder: Path) -> dict[Path, int]:
    return {path: zlib.crc32(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def on_ray(cluster) -> list[str]:
    return ["--engine", "ray", "--ray-address", cluster.address]


def overhead(source: Path) -> None:
    """From disk to disk: through daemons, whose engines are running, and as embedded commands."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        cluster = stack.enter_context(ray_cluster())
        node = cluster.add_node(cpus=default_workers())
        ray_processes = [*cluster.process_ids(cluster.head), *cluster.process_ids(node)]
        out = scratch / "out"
        convert = [*SHARDMILL, "convert", source, out / "universal"]
        check = same_every_time(lambda: checksums(out))
        settings = ["--root", source, "--root", scratch, "--workers", default_workers()]
        served, embedded = [], []
        for name, flags, servers in [("pool", [], []), ("Ray", on_ray(cluster), ray_processes)]:
            daemon = stack.enter_context(Daemon(scratch / name, *settings, *flags))
            submit, busy = [*convert, "--server", daemon.url], [daemon.process.pid, *servers]
            served.append(Contender(name, submit, check, [out], servers=busy))
            embedded.append(Contender(name, [*convert, *flags], check, [out], servers=servers))
        for title, contenders in [("Through a daemon", served), ("Embedded command", embedded)]:
            results = compare(contenders, rounds=5)
            report(title, results, baseline="pool")
            ratios = results["Ray"].ratios_to(results["pool"])
            print(f"{spread(ratios)} times the pool's time.\n")


def scaling(source: Path) -> None:
    """From MinIO to MinIO. Each node reaches it through a capped proxy of its own."""
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        s3 = stack.enter_context(services.minio(scratch))
        stack.enter_context(services.environment(s3.variables()))
        origin, out, client = upload(source, s3.new_bucket()), s3.new_bucket(), s3.client()
        bucket = {"Bucket": out.removeprefix("s3://")}

        def objects() -> dict[str, str]:
            listed = client.list_objects_v2(**bucket).get("Contents", [])
            return {entry["Key"]: entry["ETag"] for entry in listed}

        def empty() -> None:
            for key in objects():
                client.delete_object(**bucket, Key=key)

        cluster, check, results = stack.enter_context(ray_cluster()), same_every_time(objects), {}
        flags = [*on_ray(cluster), "--root", origin, "--root", out]
        url = stack.enter_context(Daemon(scratch, *flags, env={"SHARDMILL_WORKERS": ""})).url
        convert = [*SHARDMILL, "convert", origin, f"{out}/universal", "--server", url]
        for name in ("one node", "two nodes"):
            port = stack.enter_context(proxy_process(s3.port, bandwidth=NODE_BYTES_PER_SECOND))
            cluster.add_node(cpus=2, **s3.variables(port))
            results |= compare([Contender(name, convert, check, before=empty)], 2, warm_up=False)
    header = [f"{NODE_BYTES_PER_SECOND / 1e6:.0f} MB/s each way for each node", "Seconds"]
    print(markdown_table(header, [[name, spread(r.seconds)] for name, r in results.items()]), "\n")
    ratios = results["one node"].ratios_to(results["two nodes"])
    print(f"{spread(ratios)} times as fast.\n")


def main(parts: list[str]) -> int:
    source = gpt2(2)
    if not is_isolated():
        return run_isolated([sys.executable, "-m", "benchmarks.cluster", *parts])
    with services.hermetic_cloud():
        for measure in (overhead, scaling):
            if measure.__name__ in parts:
                measure(source)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["overhead", "scaling"]))
