"""Tasks that Ray's workers import."""

import asyncio
import os
import pickle
import uuid

from shardmill_workers.engines.base import Call, SharedData


def call(work, payload=None, landmarks=()):
    shared = SharedData(uuid.uuid4().hex, pickle.dumps((work, None)))
    return Call("job", 0, None, shared, pickle.dumps(payload), landmarks)


def ignore_progress(_units, _counters):
    pass


async def read_variable(_shared, name, _advance):
    return os.environ.get(name)


async def meet(_shared, place, _advance):
    """Return the node's name once `count` tasks have begun."""
    folder, count = place
    (folder / uuid.uuid4().hex).touch()
    while len(os.listdir(folder)) < count:
        await asyncio.sleep(0.02)
    return os.environ["TEST_NODE"]


async def tick(_shared, file, _advance):
    """Append this process's id to a file for ever."""
    while True:
        with file.open("a") as stream:
            print(os.getpid(), file=stream)
        await asyncio.sleep(0.02)
