"""Walks folders and expands globs, without losing sight of links that lead nowhere."""

import asyncio
import glob
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import StorageError, name_some
from shardmill_workers.storage import Listing, locations
from shardmill_workers.storage.local import walk_tree
from shardmill_workers.storage.scope import require_allowed

REQUESTS_AT_ONCE = 32

_FILE_NAME = re.compile(
    r".+\.(jsonl?|parquet|arrow|txt|md|[ct]sv|gz|zst|xz|bz2|zip|tar|bin|idx|py|log|png|jpe?g|pdf)",
    re.IGNORECASE | re.DOTALL,
)


def is_hidden(relative: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in relative.split("/"))


def refuse_broken(links: Iterable[str]) -> None:
    if found := sorted(links):
        raise StorageError(
            f"a broken link stands where data may be: {name_some(found)}; "
            "fetch or mount what it points to, or remove it"
        )


def may_be_folder(link: str) -> bool:
    return not _FILE_NAME.fullmatch(locations.name(link))


async def walk(folder: str) -> Listing:
    """The files and broken links at any depth. A folder that has two names is listed once."""
    if locations.is_url(folder):
        return Listing(await storage.walk(folder), [])
    return await asyncio.to_thread(walk_tree, folder, require_allowed, REQUESTS_AT_ONCE)


async def expand_glob(pattern: str) -> Listing:
    """What matches. As in a shell, `*` passes over hidden names.

    A broken link that the pattern would have entered as a folder is refused.
    """
    parts = pattern.split("/")
    first = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    found = Listing([], ["/".join(parts[:first]) or "/"])
    for at, part in enumerate(parts[first:], first):
        refuse_broken(filter(may_be_folder, found.broken))
        if part == "**":
            return await _match_at_any_depth(found.folders, parts[at + 1 :])
        listings = await map_bounded(storage.list_folder, found.folders, REQUESTS_AT_ONCE)
        found = Listing(
            [f for listing in listings for f in listing.files if _matches(f.location, part)],
            [f for listing in listings for f in listing.folders if _matches(f, part)],
            [f for listing in listings for f in listing.broken if _matches(f, part)],
        )
    return found


def _matches(location: str, pattern: str) -> bool:
    name = locations.name(location)
    is_shown = pattern.startswith(".") or not name.startswith(".")
    return name == pattern or (is_shown and fnmatchcase(name, pattern))


async def _match_at_any_depth(folders: list[str], rest: list[str]) -> Listing:
    patterns = ["**", *(rest or ["*"])]

    def used_up(location: str, folder: str) -> set[int]:
        """How many of the patterns can have been used up after the location's last name."""
        states = {0}
        for name in locations.relative(location, folder).split("/"):
            for at, pattern in enumerate(patterns):
                if at in states and pattern == "**":
                    states.add(at + 1)
            live = [at for at in states if at < len(patterns) and _matches(name, patterns[at])]
            states = {at + 1 for at in live} | {at for at in live if patterns[at] == "**"}
        return states

    files, broken = [], []
    for folder in folders:
        below = await walk(folder)
        files += [file for file in below.files if len(patterns) in used_up(file.location, folder)]
        broken += [link for link in below.broken if len(patterns) in used_up(link, folder)]
        entered = (link for link in below.broken if used_up(link, folder) - {len(patterns)})
        refuse_broken(filter(may_be_folder, entered))
    return Listing(files, [], broken)
