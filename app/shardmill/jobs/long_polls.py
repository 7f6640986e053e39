"""The long polls that are waiting, by job."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardmill.jobs.chores import rest
from shardmill.jobs.job_view import Record
from shardmill.jobs.refusals import BusyError


@dataclass(eq=False)
class Poll:
    is_news: Callable[[Record], bool]
    answer: asyncio.Future[Record | None]
    """None tells the poll to stop waiting, and to look the job up itself."""

    def offer(self, record: Record | None) -> None:
        if not self.answer.done() and (record is None or self.is_news(record)):
            self.answer.set_result(record)


class LongPolls:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._noted: set[str] = set()
        self._woken = asyncio.Event()
        self.by_job: dict[str, set[Poll]] = {}
        self.waiting = 0

    @contextmanager
    def follow(self, job_id: str, is_news: Callable[[Record], bool]) -> Iterator[Poll]:
        if self.waiting >= self._most_waiting:
            raise BusyError(
                f"{self._most_waiting:,} polls are waiting already; try again later, "
                "or without `wait`"
            )
        poll = Poll(is_news, asyncio.get_running_loop().create_future())
        polls = self.by_job.setdefault(job_id, set())
        polls.add(poll)
        self.waiting += 1
        try:
            yield poll
        finally:
            self.waiting -= 1
            polls.remove(poll)
            if not polls:
                del self.by_job[job_id]

    def notify(self, job_id: str) -> None:
        """Say that a job has just changed."""
        if job_id in self.by_job:
            self._noted.add(job_id)
            self._woken.set()

    async def changes(self, seconds: float) -> set[str]:
        """The jobs that `notify` has named, after waiting at most this long for one."""
        await rest(self._woken, seconds)
        noted, self._noted = self._noted, set()
        return noted
