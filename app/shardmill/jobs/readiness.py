"""Whether the database would take a job now. Only a write shows that."""

import asyncio

from shardmill.jobs.logs import log
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill.jobs.store import JobStore

_READ_SECONDS = 3
_WRITE_SECONDS = 1
_REST_SECONDS = 1  # anyone may ask, so asking must not keep the disk busy


class Readiness:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._fault: str | None = None
        self._trial: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()

    def note(self, error: StoreUnavailableError | None) -> None:
        """Take the outcome of storing a job."""
        fault = None if error is None else str(error)
        if fault != self._fault:
            if fault:
                log.error("no job can be stored: %s", fault)
            else:
                log.info("jobs can be stored again")
        self._fault = fault

    async def is_ready(self) -> bool:
        if self._trial is None or self._trial.done():
            self._tried.clear()
            self._trial = asyncio.create_task(self._try_a_job())
        # Not `wait_for`, which would wait for a silent server to confirm the cancellation.
        read, tried = asyncio.create_task(self._reads()), asyncio.create_task(self._tried.wait())
        # A disk that a conversion keeps busy is slow, and not broken: the last outcome stands.
        await asyncio.wait([tried], timeout=_WRITE_SECONDS)
        await asyncio.wait([read], timeout=_READ_SECONDS - _WRITE_SECONDS)
        is_ready = read.done() and read.result() and self._fault is None
        read.cancel()
        tried.cancel()
        return is_ready

    async def _reads(self) -> bool:
        try:
            await self._store.check()
        except StoreUnavailableError:
            return False
        return True

    async def _try_a_job(self) -> None:
        try:
            await self._store.rehearse()
            self.note(None)
        except StoreUnavailableError as error:
            self.note(error)
        self._tried.set()
        if self._fault is None:
            await asyncio.sleep(_REST_SECONDS)
