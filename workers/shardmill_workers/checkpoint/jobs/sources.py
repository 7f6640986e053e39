"""From a user's source and tag to one checkpoint's training state."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import (
    RECORD_FILE,
    TRAINER_FOLDER,
    TRAINER_STATE,
    Folder,
    MissingFilesError,
    blame_file,
    is_dcp,
    read_json,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.jobs.frameworks import framework_of
from shardmill_workers.checkpoint.jobs.provenance import recorded_files
from shardmill_workers.checkpoint.jobs.tags import (
    NEWEST_COMPLETE,
    Found,
    find_candidates,
    locate,
    names_of,
    open_folder,
    step_in_name,
)
from shardmill_workers.checkpoint.requests import CheckpointRequest
from shardmill_workers.errors import DamagedFileError, NotReadyError, ShardmillError, name_some
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import is_allowed

_ENGINE_FOLDER = re.compile(r"pytorch_model(_\d+)?")


class Opened(NamedTuple):
    source: Source
    framework: Framework
    reader: Reader
    warnings: list[str]


async def read_found(found: Found, wanted: Wanted, reader: Reader | None = None) -> Opened:
    reader, folder = reader or Reader(), found.folder
    has_chosen_folder = wanted.model_key in folder.location.split("/")[-2:]
    if wanted.model_key and not has_chosen_folder and not found.framework.has_keyed_models(folder):
        raise ShardmillError(
            f"{folder.title} is one model, and not named {wanted.model_key!r}; "
            "give that model's folder, or leave --model-key out"
        )
    if has_chosen_folder and not is_dcp(folder) and not folder.chosen:
        wanted = wanted._replace(model_key=None)
    with blame_file(folder.title):
        source = await found.framework.read(folder, reader, wanted)
    if source.state.step is None:
        source.state.step = step_in_name(folder.location)
    return Opened(source, found.framework, reader, found.warnings + source.state.warnings)


async def is_original(folder: Folder) -> bool:
    """Whether a run saved it. One that was resumed from a bundle saves into that bundle."""
    parent = locations.parent(folder.location)
    bundled = await recorded_files(parent) if is_allowed(parent) else ()
    return RECORD_FILE not in folder.files and not any(
        name.startswith(f"{folder.name}/") for name in bundled
    )


async def require_whole_run(home: str) -> None:
    """The Trainer saves its state last."""
    if TRAINER_FOLDER.fullmatch(locations.name(home)):
        if (file := await storage.stat(locations.join(home, TRAINER_STATE))) is None:
            raise MissingFilesError(home, [TRAINER_STATE], "the Trainer had not finished saving it")
        await read_json(file)


async def open_whole(folder: Folder, model_key: str | None, *, whole_run: bool) -> Opened:
    """Raises `DamagedFileError` unless all its files are there and open."""
    if (framework := framework_of(folder)) is None:
        raise NotReadyError("it has no checkpoint files yet")
    wanted = Wanted(whole_tensors=False, every_file=True, model_key=model_key)
    opened = await read_found(Found(folder, framework), wanted)
    if whole_run or framework.is_last_resort:
        await require_whole_run(opened.source.home)
    return opened


async def step_of(folder: Folder, model_key: str | None = None) -> int:
    if (step := step_in_name(folder.location)) is not None:
        return step
    with suppress(DamagedFileError):
        step = (await open_whole(folder, model_key, whole_run=False)).source.state.step
    # One that does not say is tried first, so that it is named among those skipped.
    return 1 << 63 if step is None else step


def _refuse_several_models(run: Folder, folders: Sequence[Folder]) -> None:
    """The steps of one run differ only in their numbers, or in their own names."""
    series: dict[str, Folder] = {}
    for folder in folders:
        parent, _, name = locations.relative(folder.location, run.location).rpartition("/")
        is_model = re.fullmatch(r"actor|critic|pytorch_model(_\d+)?", name)
        # Converted copies and the Trainer's folders lie among the tags of a run.
        parent = "" if TRAINER_FOLDER.fullmatch(parent) else re.sub(r"\d+", "", parent)
        series.setdefault(f"{parent}/{name if is_model else ''}", folder)
    if len(series) > 1:
        raise ShardmillError(
            f"{run.location} holds the checkpoints of several models or runs, such as "
            f"{names_of(run, list(series.values()))}; give the folder of one, or its --model-key"
        )


async def _newest_complete(run: Folder, model_key: str | None, whole_run: bool) -> Found:
    own = framework_of(run)
    candidates = [] if own and not own.is_last_resort else await find_candidates(run, model_key)
    if not candidates:
        return await locate(run, None, model_key)
    # A converted copy may be of a step that the run has since been rolled back from.
    originals = [folder for folder in candidates if await is_original(folder)]
    _refuse_several_models(run, [folder for folder in originals if framework_of(folder)])
    skipped = []
    for folders in (originals, [folder for folder in candidates if folder not in originals]):
        ranked = [(await step_of(folder, model_key), folder) for folder in folders]
        for _, folder in sorted(ranked, key=lambda item: item[0], reverse=True):
            try:
                opened = await open_whole(folder, model_key, whole_run=whole_run)
            except DamagedFileError as error:
                name = locations.relative(folder.location, run.location)
                skipped.append(f"skipped {name}: {error}")
            else:
                return Found(folder, opened.framework, skipped)
    raise NotReadyError("\n".join([f"{run.location} has no complete checkpoint", *skipped]))


async def find_source(request: CheckpointRequest, *, whole_run: bool = False) -> Found:
    """With `whole_run`, a checkpoint is complete only if its framework's files are there too."""
    run = await open_folder(request.source)
    if request.tag == NEWEST_COMPLETE and NEWEST_COMPLETE not in run.folders:
        return await _newest_complete(run, request.model_key, whole_run)
    return await locate(run, request.tag, request.model_key)


async def refuse_unchosen_engine(request: CheckpointRequest, found: Folder) -> None:
    """Accelerate's `latest` names whichever of its engines saved last."""
    is_chosen = request.tag or request.model_key or request.source == found.location
    if is_chosen or not _ENGINE_FOLDER.fullmatch(found.name):
        return
    home = await Folder.read(locations.parent(found.location))
    if len(models := list(filter(_ENGINE_FOLDER.fullmatch, home.folders))) > 1:
        raise ShardmillError(
            f"{home.location} holds the models {name_some(models)}; choose one with --tag"
        )


async def find_original(location: str, copy: Folder) -> Found:
    """The checkpoint of a run that a copy in it was converted from."""
    run, step = await Folder.read(location), await step_of(copy)
    candidates = [] if run.location == copy.location else await find_candidates(run)
    alike = [c for c in candidates if await is_original(c) and await step_of(c) == step]
    if len(alike) != 1 or await is_original(copy):
        raise ShardmillError(
            f"{location} leads to {copy.title}, which would be compared with itself; "
            "name the original with --tag"
        )
    return await locate(alike[0], None)
