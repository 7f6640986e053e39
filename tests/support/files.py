"""Moves small trees of files to and from any store."""

import asyncio
import contextvars
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded, read_ahead
from shardmill_workers.storage import locations


def _wait(work):
    """On a thread of its own, so that an `async def` test may call it too."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, asyncio.run, work).result()


def write_tree(folder, files):
    """`files` maps relative names to bytes."""

    def write(name):
        return storage.write_file(locations.join(str(folder), name), files[name])

    _wait(map_bounded(write, files, 4))


def read_tree(folder):
    """Every file below a path or URL, hidden ones too, as relative names and bytes."""

    async def read(file):
        return locations.relative(file.location, str(folder)), bytes(await storage.read(file))

    async def read_all():
        return dict(await map_bounded(read, await storage.walk(str(folder)), 4))

    return _wait(read_all())


def stream_of(file, start=0, stop=None, block=None):
    """Yield a file's bytes in blocks, with read-ahead. Use `contextlib.aclosing`."""
    traits = storage.traits(file.location)
    end, step = file.size if stop is None else stop, block or traits.window_bytes
    return read_ahead(
        lambda offset: storage.read(file, offset, min(step, end - offset)),
        range(start, end, step),
        traits.windows_ahead,
    )


def without_history(tree):
    """Blank what a conversion's record says of where its source lay, and since when."""
    history = re.compile(rb'"(source_location|saved_at)": "[^"]*"')
    return {
        name: history.sub(b"", data) if name.endswith("shardmill.json") else data
        for name, data in tree.items()
    }


def upload(path, folder):
    """Copy a local folder to a path or URL, one file in memory at a time, and return that."""
    for file in sorted(Path(path).rglob("*")):
        if file.is_file():
            write_tree(folder, {file.relative_to(path).as_posix(): file.read_bytes()})
    return folder
