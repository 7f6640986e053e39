"""Finds a run's checkpoint folders, and notices changes in them, from listings alone."""

import hashlib
import re
import time
from collections import deque
from collections.abc import Iterable

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import (
    ITERATION_FILE,
    RECORD_FILE,
    Folder,
)
from shardmill_workers.checkpoint.jobs.frameworks import framework_of
from shardmill_workers.checkpoint.jobs.tags import find_candidates, read_pointer, step_in_name
from shardmill_workers.errors import ShardmillError, StorageError, name_some
from shardmill_workers.storage import locations

# The Trainer, for one, has saved into tmp-checkpoint-N, and then renamed that.
_TEMPORARY = re.compile(r"^(\.|te?mp[-_])|[-_.]te?mp$")
_LONGEST_SAVE_SECONDS = 600


def named_step(folder: str) -> int | None:
    return step_in_name("/" + locations.name(folder))


async def listing_of(folder: str) -> str | None:
    """Changes with any file below the folder, other than those of a job's work area."""
    files = [
        file
        for file in await storage.walk(folder)
        if "shardmill-work" not in locations.relative(file.location, folder)
    ]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:32] if files else None


async def untracked(folder: str, step: int, saved_at: float) -> str | None:
    """Megatron and verl note a step in their tracker once every rank has saved it."""
    if time.time() - saved_at > _LONGEST_SAVE_SECONDS:
        return None
    tracker = await storage.stat(locations.join(locations.parent(folder), ITERATION_FILE))
    named = await read_pointer(tracker) if tracker else ""
    is_behind = named.isdecimal() and int(named) < step
    return f"{ITERATION_FILE} still names step {named}" if is_behind else None


def _turn(queue: deque[str], members: Iterable[str]) -> list[str]:
    """The next member in a rotation, if there is any."""
    if not queue:
        queue.extend(members)
    return [queue.pop()] if queue else []


class Survey:
    """A look costs a few listings however many checkpoints there are, unless the run has saved."""

    def __init__(self, run: str, model_key: str | None) -> None:
        self._run = self._shelf = run
        self._model_key = model_key
        self._pointers: object = None
        self._is_tag: dict[str, bool] = {}
        self._other_turns: deque[str] = deque()
        self._turns: deque[str] = deque()
        self.folders: set[str] = set()
        self.has_looked = False

    async def look(self) -> set[str]:
        """Bring `folders` up to date, and return those that are worth listing now."""
        before, pointers = self.folders, self._pointers
        shelf = await self._read(self._shelf)
        if not self.folders:
            run = shelf if self._shelf == self._run else await Folder.read(self._run)
            self.has_looked |= run.is_empty
            if (found := await self._find_shelf(run)) != self._shelf:
                await self._read(found)
                self._shelf = found
        self.has_looked = True
        if self.folders != before or self._pointers != pointers:
            return set(self.folders)
        return set(_turn(self._turns, sorted(self.folders))) & self.folders

    async def _read(self, location: str) -> Folder:
        shelf = await Folder.read(location)
        visible = [path for name, path in shelf.folders.items() if not _TEMPORARY.search(name)]
        named = {path for path in visible if named_step(path) is not None}
        pointers = [file for name, file in shelf.files.items() if name.startswith("latest")]
        others = [path for path in visible if path not in named and not self._is_tag.get(path)]
        due = others if pointers != self._pointers else _turn(self._other_turns, others)
        for path in others:
            if path in due or path not in self._is_tag:
                self._is_tag[path] = await _holds_checkpoint(path)
        self._is_tag = {path: self._is_tag[path] for path in visible if path not in named}
        self._pointers = pointers
        self.folders = named | {path for path, is_tag in self._is_tag.items() if is_tag}
        return shelf

    async def _find_shelf(self, run: Folder) -> str:
        """torchtitan, for one, saves into a folder of its own inside the run's."""
        if run.is_empty:
            raise ShardmillError(f"{run.location} does not exist or is empty; waiting for it")
        if (own := framework_of(run)) and not own.is_last_resort:
            raise ShardmillError(f"{run.location} is one checkpoint; watch the folder above it")
        found = await find_candidates(run, self._model_key)
        shelves = {
            locations.parent(folder.location) for folder in found if RECORD_FILE not in folder.files
        }
        shelves = {
            shelf
            for shelf in shelves
            if named_step(shelf) is None
            and not _TEMPORARY.search(locations.name(shelf))
            and not await storage.stat(locations.join(shelf, RECORD_FILE))
        }
        if len(shelves) > 1:
            names = name_some(locations.name(shelf) for shelf in sorted(shelves))
            raise ShardmillError(f"{run.location} holds several runs ({names}); watch one of them")
        return shelves.pop() if shelves else run.location


async def _holds_checkpoint(location: str) -> bool:
    try:
        folder = await Folder.read(location)
    except StorageError:  # such as lost+found; it has its turn again
        return False
    framework = framework_of(folder)
    return bool(framework and not framework.is_last_resort) and RECORD_FILE not in folder.files
