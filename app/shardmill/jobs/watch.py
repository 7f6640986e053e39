"""Wakes the long polls of a job when it may have changed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.jobs.refusals import BusyError


class Watch:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._events: dict[str, set[asyncio.Event]] = {}
        self.waiting = 0

    @property
    def job_ids(self) -> list[str]:
        return list(self._events)

    @contextmanager
    def follow(self, job_id: str) -> Iterator[asyncio.Event]:
        if self.waiting >= self._most_waiting:
            raise BusyError(
                f"{self._most_waiting:,} polls are waiting already; try again later, "
                "or without `wait`"
            )
        event = asyncio.Event()
        events = self._events.setdefault(job_id, set())
        events.add(event)
        self.waiting += 1
        try:
            yield event
        finally:
            self.waiting -= 1
            events.remove(event)
            if not events:
                del self._events[job_id]

    def notify(self, job_id: str) -> None:
        for event in self._events.get(job_id, ()):
            event.set()
