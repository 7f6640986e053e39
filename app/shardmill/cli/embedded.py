"""Runs a job in this process, with no daemon and no database."""

import asyncio
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any

from shardmill.cli.progress import ProgressDisplay
from shardmill.cli.quick_imports import quick_imports
from shardmill.cli.terminal import ShowResult, conclude, reporting_errors, tell
from shardmill.jobs.job_view import (
    LiveFields,
    Record,
    document,
    failure,
    new_record,
    request_fields,
)
from shardmill_workers.engines import create_engine
from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.pipeline.runner import JobControl, run_job

_REFRESH_SECONDS = 0.1
_BAR_AFTER_SECONDS = 0.3  # a job that ends sooner need not pay for importing rich


def run_embedded(
    request: JobRequest,
    show: ShowResult | None = None,
    *,
    as_json: bool = False,
    quiet: bool = False,
    workers: int | None = None,
    engine: str = "process",
    ray_address: str | None = None,
) -> dict[str, Any]:
    """Return the job's result. If it does not succeed, say why and exit."""
    with reporting_errors(as_json):
        with ProgressDisplay(quiet, _BAR_AFTER_SECONDS) as display:
            run = _Run(request.normalized(), create_engine(engine, workers, ray_address), display)
            job = document(asyncio.run(run.complete()))
        status = conclude(job, show, as_json)
    if status and run.stopped_by is not None:
        is_kept = run.stopped_by != signal.SIGINT
        tell("stopped; run the same command again to resume" if is_kept else "cancelled")
        status = 128 + run.stopped_by
    if status:
        sys.exit(status)
    result: dict[str, Any] = job["result"]
    return result


class _Run:
    def __init__(self, request: JobRequest, engine: Engine, display: ProgressDisplay) -> None:
        self._request = request
        self._engine = engine
        self._display = display
        self._control = JobControl()
        self._record = new_record(None, request_fields(request), priority=0)
        self._live = LiveFields(self._control, self._record["created_at"])
        self.stopped_by: int | None = None

    async def complete(self) -> Record:
        work = asyncio.create_task(self._work())
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, self._stop, work, number)
        while not work.done():
            self._live.sample()
            self._display.show(self._control.progress.snapshot())
            await asyncio.wait([work], timeout=_REFRESH_SECONDS)
            self._display.warn(self._control.warnings)
        times = {"started_at": self._record["created_at"], "finished_at": time.time()}
        return {**self._record, **self._live.read(), **times, "attempts": 1, **_ending(work)}

    async def _work(self) -> dict[str, Any]:
        with quick_imports():
            self._request.preload()
        async with self._engine as engine:
            return await run_job(self._request, engine, self._control)

    def _stop(self, work: asyncio.Task[Any], number: int) -> None:
        """Ctrl-C cancels. Other signals come from a scheduler or a lost login: keep the work."""
        if self.stopped_by is None:
            self.stopped_by = number
            self._control.keep_partial = number != signal.SIGINT
            work.cancel()
        elif number == signal.SIGINT:  # the user will not wait for the clean-up
            os._exit(128 + number)


def _ending(work: asyncio.Task[dict[str, Any]]) -> Record:
    if work.cancelled():
        return {"state": "cancelled"}
    if (error := work.exception()) is None:
        return {"state": "succeeded", "result": work.result()}
    if not isinstance(error, ShardmillError):
        traceback.print_exception(error)
    return failure(error)
