"""A job kind that copies a folder, and whose tasks a test can watch, hold up, fail or kill."""

import asyncio
import os
import signal
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Destination, Phase, Plan, Pointer, Task, fingerprint
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.storage import locations
from tests.support.files import stream_of

MARKERS = ("*.index",)


class Script:
    """A local folder through which a test and the tasks talk, whichever process they are in."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _flag(self, action, name):
        return self.folder / f"{action}-{name.replace('/', '_')}"

    def order(self, action, name, times=1):
        """The task does this after it has written its file's bytes, and before it finishes it.

        hold: wait. spin: wait without yielding. fail: raise. die: kill its worker.
        """
        self._flag(action, name).write_text(str(times))

    def release(self):
        for flag in self.folder.glob("*-*"):
            flag.unlink()

    def _note(self, log, name):
        with open(self.folder / log, "a") as stream:
            stream.write(f"{name} {os.getpid()}\n")

    def _noted(self, log):
        lines = (self.folder / log).read_text().splitlines() if (self.folder / log).exists() else []
        return [(name, int(pid)) for name, pid in map(str.split, lines)]

    def started(self):
        """The name of each task that has started, in order, repeats included."""
        return [name for name, _ in self._noted("started")]

    def holding(self):
        """The process in which each task reached its `hold` or `spin`."""
        return dict(self._noted("holding"))

    def _spend(self, action, name):
        flag = self._flag(action, name)
        if times := int(flag.read_text()) if flag.exists() else 0:
            flag.write_text(str(times - 1))
        return times > 0

    async def _obey(self, name):
        if self._flag("hold", name).exists() or self._flag("spin", name).exists():
            self._note("holding", name)
        while self._flag("spin", name).exists():
            pass
        while self._flag("hold", name).exists():
            await asyncio.sleep(0.01)
        if self._spend("fail", name):
            raise ShardmillError(f"{name} was told to fail")
        if self._spend("die", name):
            os.kill(os.getpid(), signal.SIGKILL)


async def _copy(shared, payload, advance):
    (staging, script), (name, file) = shared, payload
    if script:
        script._note("started", name)
    async with storage.create(staging.path(name), file.size) as writer:
        async with aclosing(stream_of(file)) as blocks:
            async for block in blocks:
                await writer.write(block)
                advance(len(block))
        if script:
            await script._obey(name)
    advance(0, files=1)
    return name


@dataclass(frozen=True, kw_only=True)
class _CopyPlan(Plan):
    tasks: list
    script: Script | None

    async def execute(self, run):
        await storage.write_file(run.staging.scratch("note"), b"scratch")
        shared = (run.staging, self.script)
        return {"copied": await run.phase(Phase("copy", "bytes", _copy, shared, self.tasks))}


@dataclass(frozen=True, kw_only=True)
class Copy(JobRequest):
    location_fields = ("source", "destination")

    source: str
    destination: str
    overwrite: bool = False
    owns: tuple[str, ...] | None = None
    pointers: tuple[tuple[str, str], ...] = ()
    expected_bytes: int = 0
    replaces: tuple[str, ...] = ()
    dry_run: bool = False
    script: Script | None = None

    def output_location(self):
        return self.destination

    async def plan(self):
        files = await storage.walk(self.source)
        named = [(locations.relative(file.location, self.source), file) for file in files]
        pointers, writes = tuple(Pointer(*p) for p in self.pointers), tuple(dict(named))
        options = (self.owns, pointers, self.expected_bytes, writes, self.replaces)
        return _CopyPlan(
            destination=Destination(self.destination, self.overwrite, MARKERS, *options),
            fingerprint=fingerprint(self.owns, files),
            tasks=[Task(name, file.size, (name, file)) for name, file in named],
            script=self.script,
        )


class Unplannable(Copy):
    async def plan(self):
        raise ShardmillError("it cannot be planned")
