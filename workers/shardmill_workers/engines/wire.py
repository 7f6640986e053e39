"""The messages between an engine and its processes: pickles on a socket, each after its length."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return _HEADER.pack(len(data)) + data


def listen(channel: socket.socket, deliver: Callable[[Any], object]) -> None:
    """Blocks until the other side has gone."""
    with channel.makefile("rb") as stream:
        while header := stream.read(_HEADER.size):
            deliver(pickle.loads(stream.read(*_HEADER.unpack(header))))


async def next_pickle(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*_HEADER.unpack(await reader.readexactly(_HEADER.size)))
