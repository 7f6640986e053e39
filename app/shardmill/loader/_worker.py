"""A background worker, and its messages. It is a fresh process that never imports torch."""

import os
import pickle
import socket
import struct
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from shardmill_workers.errors import ShardmillError

_LENGTHS = struct.Struct("<3Q")
_PARENT_CHECK_SECONDS = 0.5


def send(channel: socket.socket, message: object) -> None:
    """The first two arrays in a message, which are those of a load, travel uncopied."""
    arrays: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if len(arrays) == 2:
            return True
        arrays.append(buffer.raw())
        return False

    pickled = pickle.dumps(message, 5, buffer_callback=stays_in_pickle)
    arrays += [memoryview(b"")] * (2 - len(arrays))
    header = _LENGTHS.pack(len(pickled), *map(len, arrays)) + pickled
    for part in filter(None, (memoryview(header), *arrays)):
        channel.sendall(part, getattr(socket, "MSG_NOSIGNAL", 0))


def receive(channel: socket.socket) -> Any:
    """Raises `EOFError` if the other end has gone."""
    lengths = _LENGTHS.unpack(_read(channel, _LENGTHS.size))
    pickled, *arrays = (_read(channel, length) for length in lengths)
    return pickle.loads(pickled, buffers=arrays)


def _read(channel: socket.socket, length: int) -> memoryview:
    data, done = np.empty(length, np.uint8).data, 0
    while done < length:
        # All in one call: after each, this thread has to wait for the trainer's to free the GIL.
        if not (more := channel.recv_into(data[done:], 0, socket.MSG_WAITALL)):
            raise EOFError
        done += more
    return data


def _end_with(parent: int) -> None:
    """The channel would not tell: a fork of the trainer may hold it open, or a read may hang."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)


def _serve(channel: socket.socket) -> None:
    feed, worker, workers = receive(channel)
    loads = feed.loads(worker, workers)
    while True:
        try:
            load = next(loads)
        except ShardmillError as error:
            return send(channel, error)
        except Exception:
            return send(channel, traceback.format_exc())
        send(channel, load)


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with socket.socket(fileno=descriptor) as channel, suppress(EOFError, ConnectionError):
        channel.setblocking(True)
        _serve(channel)
