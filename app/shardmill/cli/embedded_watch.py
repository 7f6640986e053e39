"""Runs a watch in this process. Over a restart it remembers only what lies with its outputs."""

import asyncio
import os
import signal
import traceback
from contextlib import suppress

from shardmill.cli.convert import show
from shardmill.cli.on_done import OnDone
from shardmill.cli.progress import ProgressDisplay
from shardmill.cli.terminal import print_json, printing_safely, tell
from shardmill.jobs.job_view import describe_error
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.concurrency import cancel_and_wait
from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline.runner import JobControl, JobResult, run_job
from shardmill_workers.watch.follower import Follower
from shardmill_workers.watch.host import Outcome
from shardmill_workers.watch.ledger import Ledger
from shardmill_workers.watch.outputs import Outputs, lasting_name
from shardmill_workers.watch.request import WatchRequest

_REFRESH_SECONDS = 0.1


def watch_here(
    request: WatchRequest, engine: Engine, on_done: str | None, *, as_json: bool, quiet: bool
) -> int:
    """Return the exit status."""
    outputs = Outputs(request.destination, lasting_name(request))
    hook = None if on_done is None else OnDone(on_done, outputs, as_json)
    host = _Host(engine, hook, as_json, quiet)
    request.preload()
    if not quiet:
        tell(f"watching {request.source}; Ctrl-C stops")
    return asyncio.run(host.watch(request, outputs.owner))


class _Host:
    def __init__(self, engine: Engine, hook: OnDone | None, as_json: bool, quiet: bool) -> None:
        self._engine, self._hook, self._as_json, self._quiet = engine, hook, as_json, quiet
        self._ledger = Ledger()
        self._control = JobControl()
        self._job: asyncio.Task[Outcome] | None = None
        self._warnings: list[str] = []
        self._stopped_by = 0

    async def watch(self, request: WatchRequest, name: str) -> int:
        async with self._engine as engine:
            follower = Follower(request, self, engine, JobControl(id=name), self._ledger)
            await follower.conversions.adopt_outputs()
            chores = []
            if self._hook:
                await self._hook.resume(self._ledger.steps)
                chores.append(asyncio.create_task(self._hook.run_forever()))
            chores.append(asyncio.create_task(follower.follow()))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(
                        number, self._stop, chores[0], number
                    )
            ended, _ = await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED)
            await cancel_and_wait([*chores, *filter(None, [self._job])])
        for chore in ended:
            if not chore.cancelled():
                chore.result()
        if self._hook and (steps := sorted(self._hook.unfinished)):
            tell(f"warning: --on-done has not finished for the steps {steps}")
        tell("stopped; the same command goes on from here")
        return 128 + self._stopped_by

    def _stop(self, chore: asyncio.Task[None], number: int) -> None:
        if not self._stopped_by:
            self._stopped_by, self._control.keep_partial = number, number != signal.SIGINT
            chore.cancel()
        elif number == signal.SIGINT:  # the user will not wait for the clean-up
            os._exit(128 + number)

    async def submit(self, request: ConvertRequest, key: str) -> str:
        assert self._ledger.current is not None
        self._control = JobControl(id=key)
        self._job = asyncio.create_task(self._convert(request, self._ledger.current.number))
        return key

    async def _convert(self, request: ConvertRequest, step: int) -> Outcome:
        if self._hook:
            await self._hook.expect(step)
        try:
            result = await self._with_progress(request)
        except Exception as error:
            if not isinstance(error, ShardmillError):
                traceback.print_exception(error)
            if self._hook:
                await self._hook.forget(step)
            return Outcome(
                "failed", describe_error(error)["detail"], isinstance(error, StorageError)
            )
        with suppress(OSError), printing_safely():  # a lost terminal must not stop the watch
            if self._as_json:
                print_json({**result, "step": step})
            else:
                show({**result, "if_needed": False})
        if self._hook and result["converted"]:
            self._hook.queue(step)
        elif self._hook:
            await self._hook.forget(step)
        return Outcome("succeeded")

    async def _with_progress(self, request: ConvertRequest) -> JobResult:
        work = asyncio.create_task(run_job(request, self._engine, self._control))
        with ProgressDisplay(self._quiet, 1.0) as display:
            try:
                while not work.done():
                    display.show(self._control.progress.snapshot())
                    await asyncio.wait([work], timeout=_REFRESH_SECONDS)
                    display.warn(self._control.warnings)
            except asyncio.CancelledError:
                await cancel_and_wait([work])
        return work.result()

    async def outcome(self, job: str, seconds: float) -> Outcome | None:
        if self._job is None or job != self._control.id:
            return None
        await asyncio.wait([self._job], timeout=seconds)
        return self._job.result() if self._job.done() else Outcome("running")

    async def store(self, ledger: Ledger) -> None:
        before, self._warnings = self._warnings, ledger.warnings()
        for warning in self._warnings:
            if warning not in before:
                tell(f"warning: {warning}")

    def is_in_use(self, number: int) -> bool:
        return self._hook is not None and number in self._hook.unfinished
