"""Finds the tag folder that a user means, in folders as frameworks leave them."""

import re
from dataclasses import dataclass, field

from shardmill_workers import storage
from shardmill_workers.checkpoint.folder import TagFolder, name_some
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.text import decode_text
from shardmill_workers.storage import FileInfo, locations

NEWEST_COMPLETE = "newest-complete"
TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
_STEP_FOLDER = re.compile(r"global_step(\d+)")
_MOST_POINTER_BYTES = 4096
_FOLDERS_AT_ONCE = 16
_CANDIDATES_SHOWN = 30


@dataclass
class Found:
    folder: TagFolder
    warnings: list[str] = field(default_factory=list)


async def read_pointer(file: FileInfo) -> str:
    """The tag that a `latest` file names, however an editor or a shell saved it."""
    data = (
        bytes(await storage.read(file, 0, min(file.size, _MOST_POINTER_BYTES)))
        if file.size
        else b""
    )
    return decode_text(data, file.location).strip().removeprefix("./").rstrip("/")


def step_in_name(folder: TagFolder) -> int | None:
    parent = locations.name(locations.parent(folder.location))
    match = (
        _STEP_FOLDER.match(folder.name)
        or TRAINER_FOLDER.fullmatch(folder.name)
        or TRAINER_FOLDER.fullmatch(parent)
    )
    return int(match[1]) if match else None


async def find_candidates(run: TagFolder, depth: int = 2) -> list[TagFolder]:
    """The tag folders below a folder, and those that are named like one but still empty."""
    visible = [path for path in run.listing.folders if not locations.name(path).startswith(".")]
    found = []
    for child in await map_bounded(TagFolder.read, visible, _FOLDERS_AT_ONCE):
        below = [] if child.is_checkpoint or depth == 1 else await find_candidates(child, depth - 1)
        is_named = _STEP_FOLDER.fullmatch(child.name) or TRAINER_FOLDER.fullmatch(child.name)
        found += below or ([child] if child.is_checkpoint or is_named else [])
    # What was converted earlier is no rival to what a run saved.
    return [folder for folder in found if not folder.is_universal] or found


def _names(run: TagFolder, candidates: list[TagFolder]) -> str:
    ordered = sorted(candidates, key=lambda folder: step_in_name(folder) or 0, reverse=True)
    names = (locations.relative(folder.location, run.location) for folder in ordered)
    return name_some(names, _CANDIDATES_SHOWN)


async def _refuse_nothing_here(run: TagFolder) -> ShardmillError:
    run.refuse_foreign()
    if await storage.stat(run.location):
        return ShardmillError(f"{run.location} is a file; give the checkpoint's folder")
    if not run.listing.files and not run.listing.folders:
        return ShardmillError(f"{run.location} does not exist or is empty; check the location")
    return ShardmillError(
        f"{run.location} is no DeepSpeed checkpoint: it has no *_model_states.pt or "
        "*_optim_states.pt files, and no folder with them; give a run folder or a tag folder"
    )


async def _follow(run: TagFolder, tag: str) -> TagFolder | None:
    if not locations.is_safe_relative(tag):
        return None
    folder = await TagFolder.read(locations.join(run.location, tag))
    return folder if folder.listing.files or folder.listing.folders else None


def _newer_siblings(run: TagFolder, chosen: TagFolder) -> list[str]:
    step = step_in_name(chosen)
    matches = (_STEP_FOLDER.fullmatch(locations.name(path)) for path in run.listing.folders)
    return [m[0] for m in matches if m and step is not None and int(m[1]) > step]


async def locate(run: TagFolder, tag: str | None) -> Found:
    if run.is_checkpoint and tag in (None, run.name):
        return Found(run)
    if tag is not None:
        if chosen := await _follow(run, tag.rstrip("/")):
            return await locate(chosen, None)
        if not (candidates := await find_candidates(run)) and not run.is_checkpoint:
            raise await _refuse_nothing_here(run)
        known = f"its tags are {_names(run, candidates)}" if candidates else "it is a tag folder"
        raise ShardmillError(f"{run.location} has no tag {tag!r}; {known}")

    stale = ""
    if pointer := run.file("latest"):
        named = await read_pointer(pointer)
        if (chosen := await _follow(run, named)) and chosen.is_checkpoint:
            newer = _newer_siblings(run, chosen)
            warning = (
                f"{pointer.location} names {named}, which was read, but {name_some(newer)} "
                f"is newer; choose with --tag NAME or --tag {NEWEST_COMPLETE}"
            )
            return Found(chosen, [warning] if newer else [])
        if chosen:
            chosen.refuse_foreign()
        stale = f"{pointer.location} names {named!r:.200}, which is no checkpoint there"
    candidates = [folder for folder in await find_candidates(run) if folder.is_checkpoint]
    if not candidates:
        raise (
            ShardmillError(f"{stale}; check the location")
            if stale
            else await _refuse_nothing_here(run)
        )
    if len(candidates) > 1:
        raise ShardmillError(
            f"{stale or run.location + ' has no `latest` file'}, and there are several "
            f"checkpoints: {_names(run, candidates)}; choose with --tag NAME or "
            f"--tag {NEWEST_COMPLETE}"
        )
    (only,) = candidates
    return Found(only, [f"{stale}; read the only one, {_names(run, [only])}"] if stale else [])
