"""The watch itself: it looks at the run, and decides which checkpoint is to be converted when."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import cast

from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.pipeline.runner import run_job
from shardmill_workers.storage.scope import storage_scope
from shardmill_workers.watch.conversions import Conversions
from shardmill_workers.watch.host import Host, Outcome
from shardmill_workers.watch.ledger import MOST_SHOWN, Ledger, Step
from shardmill_workers.watch.probe import ProbeRequest, Verdict
from shardmill_workers.watch.request import WatchRequest
from shardmill_workers.watch.survey import Survey, listing_of, named_step, untracked

PATIENCE_LOOKS = 30
"""A save that seems unfinished, and has not changed for this many intervals, has ended."""
_OVERTAKEN_LOOKS = 3
_MOST_SETTLING_SECONDS = 2.0


@dataclass
class _Sight:
    """A folder since it last changed."""

    listing: str | None
    since: float
    verdict: Verdict | None = None
    is_steady: bool = False
    is_settled: bool = False
    """Nothing is left to do until it changes."""


def _in_turn(folder: str) -> tuple[bool, int, int, str]:
    """The oldest first, and a checkpoint before its copies."""
    step = named_step(folder)
    return step is None, step or 0, len(folder), folder


class Follower:
    def __init__(
        self, request: WatchRequest, host: Host, engine: Engine, control: JobControl, ledger: Ledger
    ) -> None:
        """`control` gives the watch's name, which marks its outputs, its priority and its roots."""
        self._request, self._host, self._engine, self._control = request, host, engine, control
        self._ledger = ledger
        self._survey = Survey(request.source, request.model_key)
        self._sights: dict[str, _Sight] = {}
        self._faults: dict[str, str] = {}
        self._stored: object = None
        self._settling = min(request.interval, _MOST_SETTLING_SECONDS)
        self.conversions = Conversions(request, host, ledger, control.id)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(await self.advance())

    async def end_with(self, outcome: Outcome | None) -> None:
        """The watch is cancelled, and its last job with it. If it is retried, so is that step."""
        if step := self._ledger.current:
            is_done = outcome and outcome.state == "succeeded"
            with storage_scope(self._control.roots):
                concluding = self.conversions.conclude(step, outcome if is_done else None)
                await self._guarded("job", concluding)
            await self._host.store(self._ledger)

    async def advance(self) -> float:
        """Do what is due, and return the seconds until the next call."""
        ledger, interval, self._faults = self._ledger, self._request.interval, {}
        with storage_scope(self._control.roots):
            if step := ledger.current:
                await self._guarded("job", self.conversions.see_through(step, interval))
                if step.state == "waiting":
                    self._sights.pop(step.source, None)
            await self._guarded("keep", self.conversions.remove_old())
            await self._guarded("run", self._look())
        ledger.faults = list(self._faults.values())
        if (state := ledger.stored()) != self._stored:
            await self._host.store(ledger)
            self._stored = state
        if ledger.current:
            return interval if "job" in self._faults else 0  # the next call waits for the job
        is_fresh = any(not sight.is_steady for sight in self._sights.values())
        return self._settling if is_fresh and not self._faults else interval

    async def _guarded(self, subject: str, work: Awaitable[None]) -> None:
        try:
            await work
        except ShardmillError as error:
            self._faults[subject] = str(error)

    async def _look(self) -> None:
        try:
            due = await self._survey.look()
        finally:
            self._note_departures()
        folders, sights = self._survey.folders, self._sights
        due |= self._likely_next() & folders
        due |= {f for f in folders if f not in sights or not sights[f].is_settled}
        for folder in sorted(due, key=_in_turn):
            await self._guarded(folder, self._visit(folder))
        if all(sight.is_settled or sight.verdict for sight in sights.values()):
            self._ledger.done_before = []

    def _likely_next(self) -> set[str]:
        """After a roll-back, saves go on in folders that exist already."""
        steps = self._ledger.in_order()
        last = max(reversed(range(len(steps))), key=lambda at: steps[at].saved_at, default=0)
        return {step.source for step in steps[last : last + 2]}

    def _note_departures(self) -> None:
        if not self._survey.has_looked:
            return
        for folder in self._sights.keys() - self._survey.folders:
            del self._sights[folder]
        for age, step in enumerate(reversed(self._ledger.in_order())):
            if step.state == "converting" or self._still_holds(step):
                continue
            if step.state == "waiting":
                step.report_gone()
            elif age >= MOST_SHOWN and not step.has_output:
                del self._ledger.steps[step.number]

    def _still_holds(self, step: Step) -> bool:
        """A tag such as `last` comes to hold other steps."""
        sight = self._sights.get(step.source)
        said = sight.verdict.get("step") if sight and sight.verdict else None
        return step.source in self._survey.folders and said in (None, step.number)

    async def _visit(self, folder: str) -> None:
        number, sight, steps = named_step(folder), self._sights.get(folder), self._ledger.steps
        if number is not None and number % self._request.every:
            self._sights[folder] = _Sight(None, 0, is_steady=True, is_settled=True)
            return
        if sight and sight.verdict and not sight.is_settled and self._ledger.current:
            return  # it is looked at again when its turn comes
        listing, now = await listing_of(folder), time.monotonic()
        known = None if number is None else steps.get(number)
        if sight is None or sight.listing != listing:
            is_known = bool(
                listing and known and (known.source, known.listing) == (folder, listing)
            )
            self._sights[folder] = _Sight(listing, now, is_steady=is_known, is_settled=is_known)
            if number is not None and known is None:
                steps[number] = Step(number, folder)
        elif sight.is_settled:
            if known:
                await self.conversions.notice_retry(known)
        elif now - sight.since >= self._settling * 0.9:
            sight.is_steady = True
            sight.verdict = sight.verdict or await self._probe(folder)
            await self._weigh(folder, sight, sight.verdict, now - sight.since)

    async def _probe(self, folder: str) -> Verdict:
        own, request = self._control, ProbeRequest(folder=folder, model_key=self._request.model_key)
        control = JobControl(id=own.id, priority=own.priority, roots=own.roots)
        return cast(Verdict, await run_job(request, self._engine, control))

    async def _weigh(self, folder: str, sight: _Sight, verdict: Verdict, quiet: float) -> None:
        number, looks, steps = verdict["step"], quiet / self._request.interval, self._ledger.steps
        if verdict["state"] == "converted" or (number or 0) % self._request.every:
            sight.is_settled = True
            if number is not None and steps.get(number) == Step(number, folder):
                del steps[number]
            return
        if number is None:  # a tag that cannot be read has no step to be listed under
            if verdict["state"] == "damaged" or looks >= PATIENCE_LOOKS:
                self._faults[folder] = verdict["detail"]
            return
        step = steps.setdefault(number, Step(number, folder))
        is_second = step.save is not None or _in_turn(step.source) < _in_turn(folder)
        if step.source != folder and is_second and self._still_holds(step):
            sight.is_settled = step.save is not None  # a copy, or a link such as `best`
            return
        if step.state == "converting":
            return
        if verdict["state"] != "whole":
            has_ended = looks >= (PATIENCE_LOOKS if number == max(steps) else _OVERTAKEN_LOOKS)
            sight.is_settled = has_ended or verdict["state"] == "damaged"
            if step.state not in ("converted", "removed"):
                step.state, step.source = "damaged" if sight.is_settled else "waiting", folder
            if sight.is_settled or step.state == "waiting":
                step.detail = verdict["detail"]
        elif verdict["save"] == step.save and step.state in ("converted", "removed"):
            _settle(step, folder, sight, verdict)
        elif step.save is None and self._ledger.was_done(number, verdict["oldest"]):
            step.state, step.save = "removed", verdict["save"]
            _settle(step, folder, sight, verdict)
        else:
            doubt = await self._doubt(step, folder, verdict) if looks < PATIENCE_LOOKS else None
            step.state, step.source, step.detail = "waiting", folder, doubt
            is_free = not (doubt or self._ledger.current or self._host.is_in_use(number))
            # The probe may have waited long for a worker.
            if is_free and await listing_of(folder) == sight.listing:
                await self._convert(step, sight, verdict)

    async def _doubt(self, step: Step, folder: str, verdict: Verdict) -> str | None:
        """Why the run may not have finished with a checkpoint, although it opens."""
        if verdict["oldest"] <= step.saved_at < verdict["newest"]:
            return "some of its files are still those of an earlier save"
        return await untracked(folder, step.number, verdict["newest"])

    async def _convert(self, step: Step, sight: _Sight, verdict: Verdict) -> None:
        await self.conversions.order(step, verdict["save"], verdict["oldest"])
        _settle(step, step.source, sight, verdict)
        await self._guarded("job", self.conversions.submit(step))


def _settle(step: Step, folder: str, sight: _Sight, verdict: Verdict) -> None:
    step.source, step.listing, step.detail = folder, sight.listing, None
    step.saved_at, sight.is_settled = verdict["newest"], True
