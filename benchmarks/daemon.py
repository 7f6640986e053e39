"""The daemon's latency under load, and its memory and open files over many jobs.

python -m benchmarks.daemon [latency] [growth]
"""

import asyncio
import gc
import http.client
import os
import random
import statistics
import sys
import threading
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import sqlalchemy as sa

from benchmarks.convert_support.trained import gpt2
from benchmarks.harness import markdown_table, scratch_folder
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.sqlite import sqlite_database
from shardmill.jobs.state_folder import hold_state_folder
from shardmill.jobs.store import JobStore
from shardmill.jobs.tables import jobs
from tests.support.daemon import Daemon

STORED_JOBS = 100_000
CLIENTS = 50
POLL_SECONDS = 25
GROWTH_JOBS = 1000
WARM_UP_JOBS = 100
TINY = Path(__file__).parents[1] / "tests/data/gpt2-z3-dp2/checkpoint"
FILTERS = ("state=running&state=queued", "state=succeeded&state=failed", "kind=verify&state=failed")


def convert(daemon: Daemon, source: Path, destination: str) -> str:
    job = daemon.run("convert", source=source, destination=destination, overwrite=True)
    if job.state != "succeeded":
        sys.exit(f"a conversion ended as {job.state}: {job.error}")
    return job.id


async def store_copies(state: Path, job_id: str) -> list[str]:
    """Fill the database with copies of a real job's row, and return their ids."""
    chance = random.Random(0)
    ids = [uuid.UUID(int=chance.getrandbits(128)).hex for _ in range(STORED_JOBS)]
    with hold_state_folder(str(state)) as file:
        async with sqlite_database(file) as database:
            row = await JobStore(database, Outbox(database), 1).get(job_id)
            del row["seq"]
            copies = [
                {
                    **row,
                    "id": each,
                    "idempotency_key": each,
                    "kind": chance.choices(["convert", "inspect", "verify"], [80, 19, 1])[0],
                    "state": chance.choices(["succeeded", "failed", "cancelled"], [90, 8, 2])[0],
                }
                for each in ids
            ]
            async with database.exclusive() as connection:
                await connection.execute(sa.insert(jobs), copies)
    return ids


def poll(port: int, stored: list[str], running: list[str], number: int) -> dict[str, list[float]]:
    """One client. Every second it asks for a job and for a list, taking turns among kinds."""
    chance, times = random.Random(number), defaultdict(list)
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    start = time.monotonic() + chance.random()
    for second in range(POLL_SECONDS):
        statuses = [
            ("Status of the running job", f"/v1/jobs/{running[-1]}"),
            ("Status of a stored job", f"/v1/jobs/{chance.choice(stored)}"),
        ]
        lists = [
            ("List of 50, the newest", "/v1/jobs"),
            ("List of 50, filtered", f"/v1/jobs?{chance.choice(FILTERS)}"),
            ("List of 50, at any depth", f"/v1/jobs?cursor={chance.randrange(100, STORED_JOBS)}"),
        ]
        time.sleep(max(start + second - time.monotonic(), 0))
        for name, path in (chance.choice(statuses), chance.choice(lists)):
            sent = time.perf_counter()
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            times[name].append(1000 * (time.perf_counter() - sent))
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}")
    connection.close()
    return times


def poll_during_conversions(
    daemon: Daemon, source: Path, stored: list[str]
) -> dict[str, list[float]]:
    """Return each kind of request's times, in milliseconds."""
    running, polled = stored[:1], threading.Event()

    def keep_converting() -> None:
        fields = {"source": source, "destination": "out", "overwrite": True}
        while not polled.is_set():
            running.append(daemon.client.submit("convert", **fields).id)
            if (job := daemon.client.wait(running[-1])).state != "succeeded":
                raise RuntimeError(f"a conversion ended as {job.state}: {job.error}")

    times, process = defaultdict(list), psutil.Process(daemon.process.pid)
    read_before = process.io_counters().read_bytes
    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        converting = threads.submit(keep_converting)
        try:
            for client in threads.map(partial(poll, daemon.port, stored, running), range(CLIENTS)):
                for name, taken in client.items():
                    times[name] += taken
                    times["All"] += taken
        finally:
            polled.set()
        converting.result()
    # Some machines evict idle pages within seconds, which shows here.
    read = process.io_counters().read_bytes - read_before
    print(f"In this pass the daemon read {read / 1e6:.0f} MB from the disk.\n")
    return times


def measure_latency() -> None:
    source, passes = gpt2(stage=2), []
    with scratch_folder() as folder, Daemon(folder, *roots(folder, source, TINY)) as daemon:
        template = convert(daemon, source, "out")
        daemon.stop()
        stored = asyncio.run(store_copies(daemon.state, template))
        convert(daemon.start(), TINY, "warm-up")  # the first job imports its code
        gc.freeze()  # a collection here would count as the daemon's time
        with (daemon.state / "jobs.sqlite3").open("rb") as database:
            while database.read(1 << 20):
                pass
            passes.append(poll_during_conversions(daemon, source, stored))
            os.posix_fadvise(database.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            passes.append(poll_during_conversions(daemon, source, stored))
    rows = []
    for name in sorted(passes[0]):
        cuts = [statistics.quantiles(times[name], n=100, method="inclusive") for times in passes]
        rows.append([name, *(f"{each[at]:.0f}" for each in cuts for at in (49, 98))])
    header = ["Request", "Cached: median ms", "p99", "Evicted: median ms", "p99"]
    print(markdown_table(header, rows))
    print(
        f"\n{STORED_JOBS:,} stored jobs and {CLIENTS} clients, with the database in the page cache "
        "and then evicted from it.\n"
    )


def roots(*folders: Path) -> list[object]:
    return [flag for folder in folders for flag in ("--root", folder)]


def measure_growth() -> None:
    rows = []
    with scratch_folder() as folder, Daemon(folder, *roots(folder, TINY)) as daemon:
        own = psutil.Process(daemon.process.pid)
        for count in range(1, WARM_UP_JOBS + GROWTH_JOBS + 1):
            convert(daemon, TINY, f"out-{count % 10}")
            if count % (GROWTH_JOBS // 4) == WARM_UP_JOBS:
                row = [f"{count:,}"]
                for group in ([own], daemon.workers()):
                    row += [f"{sum(each.memory_info().rss for each in group) / 1e6:.1f}"]
                    row += [sum(each.num_fds() for each in group)]
                rows.append(row)
    header = ["Conversions", "Daemon MB", "Its open files", "Workers' MB", "Their open files"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    parts = sys.argv[1:] or ["latency", "growth"]
    if "latency" in parts:
        measure_latency()
    if "growth" in parts:
        measure_growth()
