"""Lets the job that owns a destination permit and record what is written there."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Protocol

from shardmill_workers.storage import locations
from shardmill_workers.storage.base import Buffer, Writer
from shardmill_workers.storage.scope import set_to

Confirm = Callable[[], Awaitable[None]]


class WriteGuard(Protocol):
    def syncs_later(self, location: str) -> bool:
        """Whether the owner makes this file durable itself, before it relies on it."""

    async def permit(self, location: str) -> None:
        """Called before anyone could see a change to the file. Raises to prevent it."""

    @property
    def confirm(self) -> Confirm | None:
        """Called before an object is replaced. Raises unless the job is the owner right now.

        None if the store lacks conditions.
        """

    def record(self, location: str, end: int) -> None:
        """Called once the file is finished up to byte `end`."""


_guard: ContextVar[WriteGuard | None] = ContextVar("guard", default=None)
guarding_writes = partial(set_to, _guard)


async def permit(location: str) -> None:
    if guard := _guard.get():
        await guard.permit(location)


def confirmation() -> Confirm | None:
    return guard.confirm if (guard := _guard.get()) else None


def guarded(writer: Writer, location: str, offset: int) -> Writer:
    guard = _guard.get()
    return writer if guard is None else _GuardedWriter(writer, guard, location, offset)


class _GuardedWriter(Writer):
    def __init__(self, writer: Writer, guard: WriteGuard, location: str, offset: int) -> None:
        self._writer, self._guard, self._location, self._end = writer, guard, location, offset
        self._shows_at_once = not locations.is_url(location)

    async def write(self, *buffers: Buffer) -> None:
        if self._shows_at_once:
            await self._guard.permit(self._location)
        self._end += sum(map(len, buffers))
        await self._writer.write(*buffers)

    async def finish(self) -> None:
        await self._guard.permit(self._location)
        if self._guard.syncs_later(self._location):
            await self._writer.finish_unsynced()
        else:
            await self._writer.finish()
        self._guard.record(self._location, self._end)

    def bypass_cache(self) -> None:
        self._writer.bypass_cache()

    async def abort(self) -> None:
        await self._writer.abort()
