"""What people do on a blob store: `python -m ... copy|convert SRC DST`."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Iterable
from pathlib import Path

import obstore
from obstore.store import from_url

PEER_TO_UNIVERSAL = (sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal")
_OBJECTS_AT_ONCE = 8
_CHUNK = 8 << 20


async def _some_at_once(calls: Iterable[Awaitable[object]]) -> None:
    slots = asyncio.Semaphore(_OBJECTS_AT_ONCE)

    async def limited(call: Awaitable[object]) -> None:
        async with slots:
            await call

    await asyncio.gather(*map(limited, calls))


async def copy(source: str, destination: str) -> None:
    """Streams every object through this process. Either side may be a file:// URL."""
    origin, target = from_url(source), from_url(destination)

    async def copy_one(path: str) -> None:
        body = await obstore.get_async(origin, path)
        await obstore.put_async(target, path, body.stream(_CHUNK), chunk_size=_CHUNK)

    await _some_at_once(copy_one(entry["path"]) for entry in obstore.list(origin).collect())


def convert(source: str, destination: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (tag := Path(scratch, "tag")).mkdir()
        out = Path(scratch, "out")
        asyncio.run(copy(source, tag.as_uri()))
        flags = ["--input_folder", tag, "--output_folder", out, "--inject_missing_state"]
        subprocess.run([*PEER_TO_UNIVERSAL, *flags], check=True)
        asyncio.run(copy(out.as_uri(), destination))


if __name__ == "__main__":
    mode, *locations = sys.argv[1:]
    if mode == "convert":
        convert(*locations)
    else:
        asyncio.run(copy(*locations))
    os._exit(0)  # obstore's threads can abort an orderly end
