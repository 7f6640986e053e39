"""Finishes the files that end at one moment together, on threads that do nothing else.

Once all of them are written, the first fsync commits the file system's journal for the rest. And
no read or write waits for a thread behind an fsync.
"""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

_THREADS = 8
_MOST_IN_A_GROUP = 16


class _Member(NamedTuple):
    steps: tuple[Callable[[], None], Callable[[], None]]
    done: asyncio.Future[None]


_forming: WeakKeyDictionary[asyncio.AbstractEventLoop, list[_Member]] = WeakKeyDictionary()


@cache
def _threads(_process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "fsync")


def _run(group: list[_Member]) -> dict[int, Exception]:
    errors: dict[int, Exception] = {}
    for step in (0, 1):
        for index, member in enumerate(group):
            try:
                if index not in errors:
                    member.steps[step]()
            except Exception as error:
                errors[index] = error
    return errors


def _answer(group: list[_Member], running: asyncio.Future[dict[int, Exception]]) -> None:
    for index, member in enumerate(group):
        if member.done.cancelled():
            continue
        if error := running.result().get(index):
            member.done.set_exception(error)
        else:
            member.done.set_result(None)


def _start(loop: asyncio.AbstractEventLoop) -> None:
    members = [member for member in _forming.pop(loop) if not member.done.cancelled()]
    for first in range(0, len(members), _MOST_IN_A_GROUP):
        group = members[first : first + _MOST_IN_A_GROUP]
        try:
            running = loop.run_in_executor(_threads(os.getpid()), _run, group)
        except RuntimeError:  # Python is exiting, and a pool takes no more work
            running = loop.create_future()
            running.set_result(_run(group))
        running.add_done_callback(partial(_answer, group))


async def in_two_rounds(first: Callable[[], None], second: Callable[[], None]) -> None:
    """Run `first`, and then `second` once the `first` of the whole group has run."""
    loop = asyncio.get_running_loop()
    if loop not in _forming:
        _forming[loop] = []
        loop.call_soon(_start, loop)
    _forming[loop].append(member := _Member((first, second), loop.create_future()))
    await member.done
