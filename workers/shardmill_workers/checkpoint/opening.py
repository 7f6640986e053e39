"""From a user's source and tag to the description of one checkpoint."""

from dataclasses import dataclass

from shardmill_workers import storage
from shardmill_workers.checkpoint import locating
from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.files import Reader
from shardmill_workers.checkpoint.folder import TagFolder
from shardmill_workers.checkpoint.layouts import describe
from shardmill_workers.checkpoint.locating import Found
from shardmill_workers.checkpoint.record import RECORD_FILE, recorded_files
from shardmill_workers.checkpoint.requests import CheckpointRequest
from shardmill_workers.errors import DamagedFileError, ShardmillError
from shardmill_workers.storage import locations


@dataclass
class Source:
    folder: TagFolder
    checkpoint: Checkpoint
    reader: Reader
    warnings: list[str]

    @property
    def run_folder(self) -> str:
        return locations.parent(self.folder.location)


async def step_of(folder: TagFolder) -> int:
    if (step := locating.step_in_name(folder)) is not None:
        return step
    file = folder.model_files.get(0) or folder.stage3_model_files.get((0, 0))
    try:
        step = (await Reader().open(file)).tree["global_steps"] if file else None
    except (DamagedFileError, LookupError, TypeError):
        step = None
    # One that does not say is tried first, so that it is named among those skipped.
    return step if type(step) is int else 1 << 63


async def is_original(folder: TagFolder) -> bool:
    """Whether a run saved it. One that was resumed from a bundle saves into that bundle."""
    bundled = await recorded_files(locations.parent(folder.location))
    return not folder.file(RECORD_FILE) and not any(
        name.startswith(f"{folder.name}/") for name in bundled
    )


async def _require_whole(folder: TagFolder, whole_run: bool) -> None:
    if not folder.is_checkpoint:
        raise DamagedFileError("it has no checkpoint files yet")
    run = locations.parent(folder.location)
    if whole_run and locating.TRAINER_FOLDER.fullmatch(locations.name(run)):
        state = await storage.stat(locations.join(run, "trainer_state.json"))
        if not state or not state.size:
            raise DamagedFileError("the Trainer had not written its trainer_state.json")
    await describe(folder, Reader(), every_file=True)


async def _newest_complete(run: TagFolder, whole_run: bool) -> Found:
    candidates = [] if run.is_checkpoint else await locating.find_candidates(run)
    if not candidates:
        return await locating.locate(run, None)
    # A converted copy may be of a step that the run has since been rolled back from.
    ranked = [(await is_original(c), await step_of(c), c) for c in candidates]
    skipped = []
    for *_, folder in sorted(ranked, key=lambda item: item[:2], reverse=True):
        try:
            await _require_whole(folder, whole_run)
        except DamagedFileError as error:
            skipped.append(f"skipped {locations.relative(folder.location, run.location)}: {error}")
        else:
            return Found(folder, skipped)
    raise ShardmillError("\n".join([f"{run.location} has no complete checkpoint", *skipped]))


async def find_source(location: str, tag: str | None, *, whole_run: bool = False) -> Found:
    """With `whole_run`, a checkpoint is complete only if its framework's files are there too."""
    run = await TagFolder.read(location)
    if tag == locating.NEWEST_COMPLETE and not run.has_folder(tag):
        return await _newest_complete(run, whole_run)
    return await locating.locate(run, tag)


async def find_original(location: str, copy: TagFolder) -> Found:
    """The checkpoint of a run that a copy in it was converted from."""
    run, step = await TagFolder.read(location), await step_of(copy)
    candidates = [] if run.is_checkpoint else await locating.find_candidates(run)
    alike = [c for c in candidates if await is_original(c) and await step_of(c) == step]
    if len(alike) != 1 or await is_original(copy):
        raise ShardmillError(
            f"{location} leads to {copy.location}, which would be compared with itself; "
            "name the original with --tag"
        )
    return Found(alike[0])


async def open_source(request: CheckpointRequest, *, whole_run: bool = False) -> Source:
    found = await find_source(request.source, request.tag, whole_run=whole_run)
    reader = Reader()
    checkpoint = await describe(found.folder, reader)
    return Source(found.folder, checkpoint, reader, found.warnings + checkpoint.warnings)
