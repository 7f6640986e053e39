"""Finds the checkpoint that a user means, in folders as frameworks leave them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import (
    ITERATION_FILE,
    RECORD_FILE,
    Folder,
)
from shardmill_workers.checkpoint.frameworks.interface import Framework
from shardmill_workers.checkpoint.jobs.frameworks import framework_of
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import NotReadyError, ShardmillError, name_some
from shardmill_workers.formats.text import decode_text
from shardmill_workers.storage import FileInfo, Listing, locations

NEWEST_COMPLETE = "newest-complete"
_STEP_FOLDER = re.compile(r"(?:global_step_?|checkpoint-|step-|iter_)(\d+)")
_ROLES = ("actor", "critic")
_MOST_POINTER_BYTES = 4096
_FOLDERS_AT_ONCE = 16
_CANDIDATES_SHOWN = 30


@dataclass
class Found:
    folder: Folder
    framework: Framework
    warnings: list[str] = field(default_factory=list)


async def read_pointer(file: FileInfo) -> str:
    """The tag that a `latest` file names, however an editor or a shell saved it."""
    data = bytes(await storage.read(file, 0, min(file.size, _MOST_POINTER_BYTES)))
    return decode_text(data, file.location).strip().removeprefix("./").rstrip("/")


def step_in_name(location: str) -> int | None:
    own, parent = locations.name(location), locations.name(locations.parent(location))
    match = _STEP_FOLDER.match(own) or _STEP_FOLDER.fullmatch(parent)
    return int(match[1]) if match else None


def _is_checkpoint(folder: Folder) -> bool:
    """Of a framework that trains, and not only a folder of weights."""
    framework = framework_of(folder)
    return framework is not None and not framework.is_last_resort


async def find_candidates(
    run: Folder, model_key: str | None = None, depth: int = 2
) -> list[Folder]:
    """The checkpoints below a folder, and the folders that are named like one but hold none."""
    visible = [path for name, path in run.folders.items() if not name.startswith(".")]
    found = []
    for child in await map_bounded(Folder.read, visible, _FOLDERS_AT_ONCE):
        is_checkpoint = _is_checkpoint(child)
        below = [] if is_checkpoint or depth == 1 else await find_candidates(child, None, depth - 1)
        found += below or ([child] if is_checkpoint or _STEP_FOLDER.fullmatch(child.name) else [])
    # DeepSpeed's own conversions have no record, and are no rivals to what a run saved either.
    found = [
        f for f in found if "zero" not in f.folders or any("optim" in n for n in f.files)
    ] or found
    named = [
        f for f in found if model_key in locations.relative(f.location, run.location).split("/")
    ]
    is_other_role = model_key in _ROLES and any(folder.name in _ROLES for folder in found)
    return named or ([] if is_other_role else found)


def names_of(run: Folder, candidates: Sequence[Folder]) -> str:
    ordered = sorted(candidates, key=lambda f: step_in_name(f.location) or 0, reverse=True)
    names = (locations.relative(folder.location, run.location) for folder in ordered)
    return name_some(names, _CANDIDATES_SHOWN)


def _nothing_here(run: Folder, candidates: Sequence[Folder]) -> ShardmillError:
    if candidates or _STEP_FOLDER.fullmatch(run.name):
        where = f"{run.location}/{names_of(run, candidates)}" if candidates else run.location
        if candidates or not run.is_empty:
            return NotReadyError(f"{where} has no checkpoint files yet")
    if run.is_empty:
        return ShardmillError(f"{run.location} does not exist or is empty; check the location")
    return ShardmillError(
        f"{run.location} is no checkpoint of DeepSpeed, FSDP, Megatron or Hugging Face, and has "
        "no folder that is; give a run's folder, a checkpoint's, or a file of weights"
    )


async def _follow(run: Folder, tag: str) -> Folder | None:
    folder = await run.below(tag) if locations.is_safe_relative(tag) else None
    return None if folder is None or folder.is_empty else folder


async def _pointed_at(run: Folder) -> tuple[FileInfo, str] | None:
    if pointer := run.files.get("latest"):
        return pointer, await read_pointer(pointer)
    if pointer := run.files.get(ITERATION_FILE):
        named = await read_pointer(pointer)
        steps = {
            str(step_in_name(name)): name for name in run.folders if _STEP_FOLDER.fullmatch(name)
        }
        return pointer, steps.get(named, named)
    return None


def _newer_siblings(run: Folder, chosen: Folder) -> list[str]:
    step, matches = step_in_name(chosen.location), map(_STEP_FOLDER.fullmatch, run.folders)
    return [m[0] for m in matches if m and step is not None and int(m[1]) > step]


async def _by_pointer(run: Folder, model_key: str | None) -> Found | str | None:
    """Or why its pointer cannot be followed."""
    if (pointed := await _pointed_at(run)) is None:
        return None
    pointer, named = pointed
    chosen = await _follow(run, named)
    if chosen and (_is_checkpoint(chosen) or pointer.location.endswith(ITERATION_FILE)):
        found = await locate(chosen, None, model_key)
        if newer := _newer_siblings(run, chosen):
            found.warnings.append(
                f"{pointer.location} names {named}, which was read, but {name_some(newer)} "
                f"is newer; choose with --tag NAME or --tag {NEWEST_COMPLETE}"
            )
        return found
    return f"{pointer.location} names {named!r:.200}, which is no checkpoint there"


async def _by_tag(run: Folder, tag: str, model_key: str | None) -> Found:
    if chosen := await _follow(run, tag.rstrip("/")):
        return await locate(chosen, None, model_key)
    candidates = await find_candidates(run)
    if not candidates and not framework_of(run):
        raise _nothing_here(run, ())
    known = f"its tags are {names_of(run, candidates)}" if candidates else "it is a tag folder"
    raise ShardmillError(f"{run.location} has no tag {tag!r}; {known}")


async def locate(run: Folder, tag: str | None, model_key: str | None = None) -> Found:
    own = framework_of(run)
    if own and not own.is_last_resort and tag in (None, run.name):
        return Found(run, own)
    if tag is not None:
        return await _by_tag(run, tag, model_key)
    if model_key in run.folders and _is_checkpoint(await run.below(str(model_key))):
        return await locate(await run.below(str(model_key)), None)
    if isinstance(stale := await _by_pointer(run, model_key), Found):
        return stale
    candidates = await find_candidates(run, model_key)
    # A run's final weights lie beside its checkpoints; a half-saved one's beside its tag folder.
    is_saving = any(folder.name.startswith("global_step") for folder in candidates)
    usable = [f for f in candidates if _is_checkpoint(f)]
    if own and not stale and not is_saving and (not usable or RECORD_FILE in run.files):
        return Found(run, own)
    usable = usable or [folder for folder in candidates if framework_of(folder)]
    if not candidates and model_key and (others := await find_candidates(run)):
        raise NotReadyError(f"{run.location} has no {model_key}, only {names_of(run, others)}")
    if not usable:
        raise (
            NotReadyError(f"{stale}; check the location")
            if stale
            else _nothing_here(run, candidates)
        )
    if len(usable) > 1 and _STEP_FOLDER.fullmatch(run.name) and not stale:
        raise ShardmillError(
            f"{run.location} has several models: {names_of(run, usable)}; choose with --model-key"
        )
    if len(usable) > 1:
        raise ShardmillError(
            f"{stale or run.location + ' has no `latest` file'}, and there are several "
            f"checkpoints: {names_of(run, usable)}; choose with --tag NAME or "
            f"--tag {NEWEST_COMPLETE}"
        )
    found = await locate(usable[0], None)
    found.warnings += [f"{stale}; read the only one, {names_of(run, usable)}"] if stale else []
    return found


async def open_folder(location: str) -> Folder:
    """A file is a folder that has only that file."""
    folder = await Folder.read(location)
    if folder.is_empty and (file := await storage.stat(location)):
        return Folder(locations.parent(location), Listing([file], [], []), file)
    return folder
