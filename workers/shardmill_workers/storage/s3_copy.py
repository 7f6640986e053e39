"""Copies an object inside S3 in parts. One request copies at most 5 GB, and slowly."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from shardmill_workers.concurrency import map_bounded, uninterrupted
from shardmill_workers.errors import StorageError
from shardmill_workers.storage.scope import count_traffic

if TYPE_CHECKING:
    from shardmill_workers.storage.aws import Bucket

T = TypeVar("T")

_PARTS_AT_ONCE = 8
_ABORT_SECONDS = 5


async def copy_in_parts(bucket: "Bucket", source: str, target: str, starts: range) -> None:
    """`starts` has each part's first byte, and stops at the object's size."""
    threads = ThreadPoolExecutor(_PARTS_AT_ONCE + 1)  # the loop's own are few, and others need them

    async def call(function: Callable[..., T], *arguments: Any) -> T:
        count_traffic()
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    async def copy_part(start: int) -> str:
        span = range(start, min(start + starts.step, starts.stop))
        return await call(bucket.copy_part, source, target, upload, starts.index(start) + 1, span)

    upload = await call(bucket.begin_upload, target)
    try:
        tags = await map_bounded(copy_part, starts, _PARTS_AT_ONCE)
        await call(bucket.complete_upload, target, upload, tags)
    except BaseException:
        with suppress(StorageError, TimeoutError):
            aborting = call(bucket.abort_upload, target, upload)
            await uninterrupted(asyncio.wait_for(aborting, _ABORT_SECONDS))
        raise
    finally:
        threads.shutdown(wait=False)
