"""Plans a conversion as for a blob store, and estimates its requests from a sample of its tasks."""

import asyncio
import json
import random
import sys
import time
from dataclasses import replace

from shardmill_workers import storage
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.storage.blob import BlobStore
from shardmill_workers.storage.local import LocalStore
from shardmill_workers.storage.scope import storage_scope
from shardmill_workers.transfer import fetching, lanes

SAMPLED_TASKS = 40


def reads_of_task(outputs, group, window_bytes):
    _, windows = lanes.windows_of(outputs, group, window_bytes)
    return sum(
        len(fetching._coalesce([r for step in window for r in step[4]])) for window in windows
    )


async def main(source, destination):
    LocalStore.traits = replace(BlobStore.traits, shares_uploads=True)
    started = time.perf_counter()
    with storage_scope(None) as traffic:
        plan = await ConvertRequest(source=source, destination=destination).plan()
    seconds, transfer = time.perf_counter() - started, plan.transfer
    window_bytes = storage.traits(source).window_bytes
    sample = random.Random(0).sample(transfer.tasks, SAMPLED_TASKS)
    reads = sum(reads_of_task(*transfer.pages.look_up(t.payload), window_bytes) for t in sample)
    found = {
        "planning seconds": round(seconds, 1),
        "planning requests": traffic["requests"],
        "tasks": len(transfer.tasks),
        "files": transfer.files,
        "bytes": transfer.size,
        "estimated reads": reads * transfer.size // sum(task.size for task in sample),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
