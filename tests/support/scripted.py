"""A kind of job that does as a test tells it, on the real shared path.

`python -m tests.support.scripted_main` is the `shardmill` command with this kind added.
"""

import asyncio
import os
import signal
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, NotReadyError
from shardmill_workers.pipeline.plan import Destination, Phase, Plan, Task, fingerprint
from shardmill_workers.pipeline.request import JobRequest, option

MAIN = "tests.support.scripted_main"
TASKS, TASK_BYTES = 4, 100
HELD_AT = (TASKS - 1) * TASK_BYTES + TASK_BYTES // 2
"""The progress at which a job waits for its gate."""
_SHAPES = {"round": "For rolling.", "square": "For stacking."}
_WITH_SQUARE = {name: {"shape": ["square"]} for name in ("x-only-with", "x-required-with")}


@dataclass(frozen=True, kw_only=True)
class ScriptedRequest(JobRequest):
    """Write four parts and then a stamp, which no two attempts share."""

    location_fields: ClassVar[tuple[str, ...]] = ("destination", "gate")

    kind: Literal["scripted"] = "scripted"
    destination: str
    gate: str | None = None
    """The last task stops halfway until this file exists."""
    fault: Literal["error", "not-ready", "findings", "bug", "kill-worker", "kill-daemon"] | None = (
        None
    )
    text: str = ""
    """Becomes a warning, and a part of the result or the error."""
    overwrite: bool = False
    # These two only give the dashboard's form a schema with each annotation.
    shape: Literal["round", "square"] = option(
        "What to draw.", "round", json_schema_extra={"x-choices": _SHAPES}
    )
    side: int | None = option("Of the square.", None, json_schema_extra=_WITH_SQUARE)

    def output_location(self):
        return self.destination

    async def plan(self):
        return ScriptedPlan(
            request=self,
            destination=Destination(self.destination, self.overwrite, markers=("stamp",)),
            fingerprint=fingerprint(self, []),
            warnings=(self.text,) if self.text else (),
        )


async def _write_part(shared, number, advance):
    request, staging = shared
    advance(TASK_BYTES // 2)
    if number == TASKS - 1:
        while request.gate and not os.path.exists(request.gate):
            await asyncio.sleep(0.02)
        if request.fault == "error":
            raise DamagedFileError(f"part {number} is damaged {request.text}")
        if request.fault == "not-ready":
            raise NotReadyError(f"part {number} is still being saved")
        if request.fault == "bug":
            raise KeyError(os.environ["AWS_SECRET_ACCESS_KEY"])
        if request.fault == "kill-worker":
            os.kill(os.getpid(), signal.SIGKILL)
    await storage.write_file(staging.path(f"part-{number}"), bytes([number]) * TASK_BYTES)
    return number


@dataclass(frozen=True, kw_only=True)
class ScriptedPlan(Plan):
    request: ScriptedRequest

    async def execute(self, run):
        request = self.request
        if request.fault == "kill-daemon":
            os.kill(os.getpid(), signal.SIGKILL)
        tasks = [Task(f"part-{number}", TASK_BYTES, number) for number in range(TASKS)]
        await run.phase(Phase("write", "bytes", _write_part, (request, run.staging), tasks))
        result = {"stamp": uuid.uuid4().hex, "text": request.text}
        if request.fault == "findings":
            error = DamagedFileError("1 problem was found")
            error.result = result
            raise error
        await storage.write_file(run.staging.path("stamp"), result["stamp"].encode())
        return result


def assert_whole(folder, result):
    """The folder holds the output of the very attempt that gave this result, and nothing else."""
    expected = {f"part-{number}": bytes([number]) * TASK_BYTES for number in range(TASKS)}
    expected["stamp"] = result["stamp"].encode()
    assert {file.name: file.read_bytes() for file in Path(folder).iterdir()} == expected


def entries(folder):
    """What jobs have left in a daemon's folder, hidden work areas included."""
    return sorted(set(os.listdir(folder)) - {".shardmill-state", "gate"})


def hold(daemon, destination, gate="gate", **fields):
    """Submit a job, and return it once it waits for its gate."""
    from tests.support.daemon import wait_until

    job = daemon.client.submit("scripted", destination=destination, gate=gate, **fields)
    return wait_until(lambda: held(daemon, job), "the job to reach its gate")


def held(daemon, job):
    job = daemon.client.get(job)
    assert not job.finished, job
    return job if job.state == "running" and job.progress.done == HELD_AT else None
