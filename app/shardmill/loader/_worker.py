"""A background worker, which is a fresh process that never imports torch; and its channel.

The worker puts a load's tokens in the next slot of a ring in shared memory, sends the rest of
the load, and waits until the trainer has taken that before it fills another slot.
"""

import math
import mmap
import os
import pickle
import socket
import threading
import time
import traceback
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from shardmill.loader._feed import Feed
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers

LOADS_AHEAD = 2
# Besides those: the load that the trainer is using, and the one that the worker is making.
_SLOTS = LOADS_AHEAD + 2
_LENGTH_BYTES = 8
_PARENT_CHECK_SECONDS = 0.5


def map_ring(descriptor: int, feed: Feed) -> Integers:
    shape = _SLOTS, feed.load_rows, feed.seq_len + 1
    size = math.prod(shape) * np.dtype(feed.stream.dtype).itemsize
    os.ftruncate(descriptor, size)
    return np.ndarray(shape, feed.stream.dtype, mmap.mmap(descriptor, size))


def send(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    length = len(data).to_bytes(_LENGTH_BYTES)
    channel.sendall(length + data, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> Any:
    """Raises `EOFError` if the other end has gone."""
    return pickle.loads(_read(channel, int.from_bytes(_read(channel, _LENGTH_BYTES))))


def _read(channel: socket.socket, length: int) -> bytes:
    data = b""
    while len(data) < length:
        # All in one call: after each, a thread has to wait for the trainer's to free the GIL.
        if not (more := channel.recv(length - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


def _end_with(parent: int) -> None:
    """The channel would not tell: a fork of the trainer may hold it open, or a read may hang."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)


def _serve(channel: socket.socket, memory: int) -> None:
    feed, worker, workers = receive(channel)
    loads = feed.loads(worker, workers)
    for slot in cycle(map_ring(memory, feed)):
        try:
            slot[:], segment_starts = next(loads)
        except ShardmillError as error:
            send(channel, error)
            return
        except Exception:
            send(channel, traceback.format_exc())
            return
        send(channel, segment_starts.tobytes())
        receive(channel)


def main(descriptor: int, memory: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with socket.socket(fileno=descriptor) as channel, suppress(EOFError, ConnectionError):
        channel.setblocking(True)
        _serve(channel, memory)
