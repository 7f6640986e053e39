"""A watch's jobs, one at a time, and the removal of the outputs that have grown old."""

import sys
import uuid

from shardmill_workers.errors import ShardmillError
from shardmill_workers.watch.host import Host, Outcome, TryLaterError
from shardmill_workers.watch.ledger import Ledger, Step
from shardmill_workers.watch.outputs import Outputs
from shardmill_workers.watch.request import WatchRequest
from shardmill_workers.watch.survey import listing_of, named_step

_MOST_RETRIES = 2


class Conversions:
    def __init__(self, request: WatchRequest, host: Host, ledger: Ledger, owner: str) -> None:
        self._request, self._host, self._ledger = request, host, ledger
        self._outputs = Outputs(request.destination, owner)

    async def adopt_outputs(self) -> None:
        """Learn from their records what an earlier watch of the same name has done."""
        found, ledger, keep = await self._outputs.find(), self._ledger, self._request.keep
        ledger.steps = {step.number: step for step in found}
        if not (outputs := ledger.with_output()):
            return
        ledger.era, ledger.is_era_doubtful = outputs[-1].era, outputs[-1].is_era_doubtful
        ledger.done_at = await self._outputs.written_at(outputs[-1].number)
        if keep and len(found) >= keep:
            for first in {step.era: step for step in reversed(outputs)}.values():
                await self._note_done_before(first)

    async def _note_done_before(self, first: Step) -> None:
        """Before an era's first output came its lower steps, and all that was rolled back."""
        done = self._ledger.done_before
        done.append((first.number, await self._outputs.written_at(first.number)))
        if first.era and not first.is_era_doubtful:
            done.append((sys.maxsize, await self._outputs.saved_at(first.number)))

    async def order(self, step: Step, save: str, began: float) -> None:
        request, ledger = self._request, self._ledger
        record = await self._outputs.record(step.number)
        is_own = self._outputs.own_step(step.number, record) is not None
        self._notice_roll_back(step, save, began)
        step.retries = step.retries if save == step.save else 0
        step.era, step.is_era_doubtful, step.save = ledger.era, ledger.is_era_doubtful, save
        fields = {
            "source": step.source,
            "watch": self._outputs.mark(step),
            "expected_step": step.number if named_step(step.source) is None else None,
            "overwrite": request.overwrite or is_own,
            # Somebody else's output will do if it is the same, and is never replaced unasked.
            "if_needed": request.if_needed or bool(record and not (is_own or request.overwrite)),
        }
        step.state, step.job = "converting", None
        step.order = {"key": uuid.uuid4().hex, "fields": fields}

    def _notice_roll_back(self, step: Step, save: str, began: float) -> None:
        """The run has gone back if it saves a step after it had saved a later one."""
        ledger, is_new = self._ledger, step.save is None
        given = (s for s in ledger.steps.values() if s.save and s.era == ledger.era)
        later = [s for s in given if s.number > step.number]
        if is_new:
            later = [s for s in later if began > (s.saved_at or ledger.done_at)]
        if later and save != step.save:
            ledger.era, ledger.is_era_doubtful = ledger.era + 1, is_new

    async def submit(self, step: Step) -> None:
        assert step.order is not None
        await self._store()
        conversion = self._request.conversion(step.number, **step.order["fields"])
        try:
            step.job = await self._host.submit(conversion, step.order["key"])
        except TryLaterError:
            raise
        except ShardmillError as error:
            step.state, step.detail, step.order = "failed", str(error), None
        await self._store()

    async def see_through(self, step: Step, seconds: float) -> None:
        if step.job is None:
            await self.submit(step)
            return
        outcome = await self._host.outcome(step.job, seconds)
        if outcome is None or outcome.state not in ("queued", "running"):
            await self.conclude(step, outcome)

    async def conclude(self, step: Step, outcome: Outcome | None) -> None:
        """Without an outcome, the output's record tells how the job ended."""
        try:
            written = self._outputs.own_step(step.number, await self._outputs.record(step.number))
        except ShardmillError:
            if outcome is None or outcome.state == "succeeded":
                raise
            written = step if step.has_output else None  # the job failed on the same cause
        step.has_output = written is not None
        if outcome.state == "succeeded" if outcome else written and written.save == step.save:
            step.state, step.detail = "converted", None
            self._ledger.converted += 1
        elif outcome is None:
            step.state, step.listing, step.job = "waiting", None, None
        elif outcome.state == "cancelled":
            step.state = "cancelled"
        elif not await _is_there(step.source):
            step.report_gone()
        elif outcome.is_storage_error and step.retries < _MOST_RETRIES:
            # It gets its next job once both stores answer again.
            step.state, step.listing, step.retries = "waiting", None, step.retries + 1
        else:
            step.state, step.detail = "failed", outcome.detail
        step.order = None

    async def notice_retry(self, step: Step) -> None:
        if step.job and step.state in ("failed", "cancelled"):
            outcome = await self._host.outcome(step.job, 0)
            if outcome and outcome.state == "succeeded":
                await self.conclude(step, outcome)

    async def remove_old(self) -> None:
        faults = []
        for step in self._ledger.outdated(keep) if (keep := self._request.keep) else ():
            if step.state == "converting" or self._host.is_in_use(step.number):
                continue
            await self._store()  # which shows that the watch is still ours
            try:
                is_removed = await self._outputs.remove(step.number)
            except ShardmillError as error:
                faults.append(error)
                continue
            step.has_output = False
            if is_removed and step.state == "converted":
                step.state = "removed"
        if faults:
            raise faults[0]

    async def _store(self) -> None:
        await self._host.store(self._ledger)


async def _is_there(folder: str) -> bool:
    try:
        return await listing_of(folder) is not None
    except ShardmillError:
        return True
