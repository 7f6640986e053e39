"""Work areas: the hidden folders that hold a job's lease, journal and unfinished output."""

import asyncio
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded, uninterrupted
from shardmill_workers.errors import StorageError
from shardmill_workers.storage import locations
from shardmill_workers.storage.os_errors import explained

NAME = ".shardmill-work"
STATE = "state.json"
_LONGEST_NAME_BYTES = 200
_OWN_ENTRY = re.compile(
    r"(claim-|commit-)?[0-9a-f]{32}([./].*)?|(state|record)\.json(\.tmp)?", re.S
)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def inside(folder: str, owns: Sequence[str] | None = None) -> str:
    """Jobs that own different names in one folder have different areas."""
    return locations.join(folder, NAME if owns is None else f"{NAME}-{_digest(repr(sorted(owns)))}")


def beside(folder: str) -> str:
    name = locations.name(folder)
    if len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
        name = _digest(name)
    return locations.join(locations.parent(folder), f".{name}{NAME}")


def around(folder: str) -> list[str]:
    """Where a job that writes all of this folder, or of one above it, may have its area."""
    own = [inside(folder)] if locations.is_url(folder) else [inside(folder), beside(folder)]
    return own + (around(parent) if (parent := locations.parent(folder)) != folder else [])


def is_inside_name(name: str) -> bool:
    return name == NAME or fnmatchcase(name, f"{NAME}-{'[0-9a-f]' * 16}")


def is_area_name(name: str) -> bool:
    return is_inside_name(name) or fnmatchcase(name, f".*{NAME}")


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_owned(name: str, owns: Sequence[str] | None) -> bool:
    """Whether a name, relative to a destination, is or lies in an entry that its job owns."""
    entry = name.partition("/")[0]
    return not is_inside_name(entry) and (owns is None or matches(entry, owns))


def overlaps(
    area: str, its_names: Sequence[str] | None, folder: str, owns: Sequence[str] | None
) -> bool:
    """Whether the job of an area near a folder may write what another job owns there.

    Judged by where the area lies: another host may know a folder by another path.
    """
    if locations.parent(area) != folder or not is_inside_name(locations.name(area)):
        is_below = locations.is_within(area, folder)
        return not is_below or is_owned(locations.relative(area, folder), owns)
    if its_names is None or owns is None:
        return True
    pairs = ((its_names, owns), (owns, its_names))
    return any(name in other or matches(name, other) for own, other in pairs for name in own)


async def files_in(others: Iterable[str]) -> list[storage.FileInfo]:
    async def files_of(area: str) -> list[storage.FileInfo]:
        with suppress(StorageError):  # above the roots, or closed to this user
            return (await storage.list_folder(area)).files
        return []

    return [file for files in await map_bounded(files_of, others, 16) for file in files]


async def in_folder(folder: str) -> list[str]:
    """The areas of all jobs that write into a folder."""
    if locations.is_url(folder):
        entries = (await storage.list_folder(folder)).folders
    else:  # a listing would stat every file
        entries = [os.path.join(folder, name) for name in await asyncio.to_thread(names, folder)]
    return [entry for entry in entries if is_inside_name(locations.name(entry))]


def names(folder: str) -> list[str]:
    with explained("list", folder), suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


async def entries(area: str) -> list[str]:
    """What jobs have put in an area. Anything else there is somebody's, and never removed."""
    if locations.is_url(area):
        found = [locations.relative(file.location, area) for file in await storage.walk(area)]
    else:
        found = await asyncio.to_thread(names, area)
    return [locations.join(area, name) for name in found if _OWN_ENTRY.fullmatch(name)]


async def remove(doomed: Sequence[str]) -> None:
    """Remove what `entries` gave: objects, or local files and whole folders."""

    def remove_trees() -> None:
        for path in doomed:
            remove_tree(path)

    if doomed and locations.is_url(doomed[0]):
        await storage.delete(doomed)
    elif doomed:
        await uninterrupted(asyncio.to_thread(remove_trees))


def remove_tree(path: str) -> None:
    with explained("remove", path), suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):  # an old output may have been made read-only
            _make_writable(path)
            shutil.rmtree(path)


def _make_writable(path: str) -> None:
    for folder, _, _ in os.walk(path):
        with suppress(OSError):
            os.chmod(folder, 0o700)


async def remove_if_empty(folders: Sequence[str]) -> None:
    def remove_each() -> None:
        for folder in folders:
            with suppress(OSError):
                os.rmdir(folder)

    if not any(map(locations.is_url, folders)):
        await asyncio.to_thread(remove_each)
