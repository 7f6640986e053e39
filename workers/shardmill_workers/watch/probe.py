"""Says whether a folder holds a whole checkpoint. It reads metadata, so it runs in a worker."""

import hashlib
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from shardmill_workers.checkpoint.containers.folder import RECORD_FILE, TRAINER_STATE, Folder
from shardmill_workers.checkpoint.jobs.provenance import step_of_run
from shardmill_workers.checkpoint.jobs.sources import Opened, is_original, open_whole
from shardmill_workers.checkpoint.jobs.tags import locate
from shardmill_workers.errors import NotReadyError, ShardmillError, StorageError
from shardmill_workers.pipeline.areas import is_inside_name
from shardmill_workers.pipeline.plan import FinishedPlan, Plan
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.watch.survey import named_step


class Verdict(TypedDict, total=False):
    state: Literal["whole", "not-ready", "damaged", "converted"]
    """`converted` is for a folder that a tool made, and not the run."""
    detail: str
    step: int | None
    save: str
    oldest: float
    newest: float
    """When its first and its last file were written."""


@dataclass(frozen=True, kw_only=True)
class ProbeRequest(JobRequest):
    planner: ClassVar[str] = f"{__name__}:plan_probe"

    folder: str
    model_key: str | None


async def plan_probe(request: ProbeRequest) -> Plan:
    try:
        verdict = await _judge(await Folder.read(request.folder), request.model_key)
    except StorageError:
        raise
    except ShardmillError as error:
        verdict = Verdict(detail=str(error), step=named_step(request.folder))
        verdict["state"] = "not-ready" if isinstance(error, NotReadyError) else "damaged"
    result: dict[str, Any] = {**verdict}
    return FinishedPlan(result=result)


async def _judge(folder: Folder, model_key: str | None) -> Verdict:
    if folder.is_empty:
        raise NotReadyError(f"{folder.location} has no files yet")
    is_output = RECORD_FILE in folder.files or any(map(is_inside_name, folder.folders))
    if is_output or not await _is_original(folder):
        return Verdict(state="converted", step=named_step(folder.location))
    found = await locate(folder, None, model_key)
    opened = await open_whole(found.folder, model_key, whole_run=True)
    layout = opened.source.facts.get("layout")
    if layout == "universal":
        return Verdict(state="converted", step=named_step(folder.location))
    if RECORD_FILE in found.folder.files:
        raise NotReadyError(f"{folder.location} holds only a converted copy")
    if (step := named_step(folder.location)) is None and (
        step := step_of_run(opened.source)
    ) is None:
        raise ShardmillError(f"{folder.location} does not say its step")
    files = _files_of_save(folder, opened)
    times = [file.modified for file in files]
    # A local version also changes with a chmod or a new hard link, which is no new save.
    marks = sorted({(f.size, f.modified, f.version * locations.is_url(f.location)) for f in files})
    return Verdict(
        state="whole",
        step=step,
        save=hashlib.sha256(repr(marks).encode()).hexdigest()[:16],
        oldest=min(times, default=0.0),
        newest=max(times, default=0.0),
    )


async def _is_original(folder: Folder) -> bool:
    try:
        return await is_original(folder)
    except StorageError:  # it looks above the folder, which a bucket's policy may forbid
        return True


def _files_of_save(folder: Folder, opened: Opened) -> list[FileInfo]:
    last = folder.files.get(TRAINER_STATE)
    return [*opened.reader.opened, *([last] if last else [])]
