"""Run folders that a test saves into, and a watch on them that the test moves look by look."""

import asyncio
import json
import shutil
import time
from pathlib import Path

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline.runner import JobControl, run_job
from shardmill_workers.watch.follower import Follower
from shardmill_workers.watch.host import Outcome
from shardmill_workers.watch.ledger import Ledger
from shardmill_workers.watch.request import WatchRequest

DATA = Path(__file__).parents[1] / "data"
TRAINER = DATA / "trainer-z2/checkpoint-3"
TAG, OTHER_TAG = (DATA / case / "checkpoint/global_step3" for case in ("z2-plain-dp3", "z2-sgd"))


def save(origin, folder):
    """The files get the present time, as in a real save."""
    shutil.copytree(origin, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def record(folder):
    return json.loads((folder / "shardmill.json").read_text())


class Watch:
    """Its own host, which runs each job on the spot."""

    def __init__(self, run, destination, name="ours", roots=None, stored=None, **fields):
        fields = {"format": "safetensors", "interval": 0.05, **fields}
        self.request = WatchRequest(source=str(run), destination=str(destination), **fields)
        self.ledger = Ledger.restored(json.loads(json.dumps(stored)))
        self.jobs, self.outcomes, self.in_use, self._roots = [], {}, set(), roots
        control = JobControl(id=name, roots=roots)
        self.follower = Follower(self.request, self, InlineEngine(), control, self.ledger)

    @property
    def states(self):
        return {step.number: step.state for step in self.ledger.in_order()}

    def look(self, times=1):
        async def looks():
            for _ in range(times):
                await asyncio.sleep(await self.follower.advance())

        asyncio.run(looks())
        return self

    def until(self, condition):
        """A condition, or the states of all steps."""
        deadline = time.monotonic() + 60
        while not (condition() if callable(condition) else self.states == condition):
            assert time.monotonic() < deadline, self.ledger
            self.look()
        return self

    async def submit(self, request, key):
        self.jobs.append(request)
        try:
            await run_job(request, InlineEngine(), JobControl(roots=self._roots))
            self.outcomes[key] = Outcome("succeeded")
        except ShardmillError as error:
            self.outcomes[key] = Outcome("failed", str(error), isinstance(error, StorageError))
        return key

    async def outcome(self, job, seconds):
        return self.outcomes.get(job)

    async def store(self, ledger):
        pass

    def is_in_use(self, number):
        return number in self.in_use
