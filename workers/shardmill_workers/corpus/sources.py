"""Expands files, folders and globs into a list of files, in an order that never varies."""

import glob
import json
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, ShardmillError, StorageError
from shardmill_workers.formats.indexed import MANIFEST_SUFFIX
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, locations

REQUESTS_AT_ONCE = 32

_LARGEST_JSON_FILE = 64 * MIB
_MOST_NAMES_SHOWN = 3
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|(md5|sha\d*)sums?(\.txt)?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|_(success|metadata|common_metadata|started_\d+|committed_\d+)"
    rf"|.*(\.(bin|idx|md5|sha\d*|crc|lock)|{re.escape(MANIFEST_SUFFIX)})",
    re.IGNORECASE | re.DOTALL,
)


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def is_hidden(relative: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in relative.split("/"))


async def read_small_file(file: FileInfo, limit: int = _LARGEST_JSON_FILE) -> bytes:
    if file.size > limit:
        raise ShardmillError(f"{file.location} has {file.size:,} bytes; the limit is {limit:,}")
    return bytes(await storage.read(file)) if file.size else b""


def parse_json_object(data: bytes, location: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{location} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{location} does not hold a JSON object")
    return value


async def expand_glob(pattern: str) -> tuple[list[FileInfo], list[str]]:
    """The files and folders that match. As in a shell, `*` passes over hidden names."""
    parts = pattern.split("/")
    first = next(at for at, part in enumerate(parts) if glob.has_magic(part))
    folders = ["/".join(parts[:first]) or "/"]
    files: list[FileInfo] = []
    for at, part in enumerate(parts[first:], first):
        if part == "**":
            return await _match_at_any_depth(folders, parts[at + 1 :]), []
        listings = await map_bounded(storage.list_folder, folders, REQUESTS_AT_ONCE)
        files = [f for listing in listings for f in listing.files if _matches(f.location, part)]
        folders = [f for listing in listings for f in listing.folders if _matches(f, part)]
    return files, folders


def _matches(location: str, pattern: str) -> bool:
    name = locations.name(location)
    is_shown = pattern.startswith(".") or not name.startswith(".")
    return name == pattern or (is_shown and fnmatchcase(name, pattern))


async def _match_at_any_depth(folders: list[str], rest: list[str]) -> list[FileInfo]:
    def matches(names: list[str]) -> bool:
        # For each name, how many of the patterns can have been used up before it.
        patterns = ["**", *(rest or ["*"])]
        states = {0}
        for name in names:
            for at, pattern in enumerate(patterns):
                if at in states and pattern == "**":
                    states.add(at + 1)
            live = [at for at in states if at < len(patterns) and _matches(name, patterns[at])]
            states = {at + 1 for at in live} | {at for at in live if patterns[at] == "**"}
        return len(patterns) in states

    return [
        file
        for folder in folders
        for file in await storage.walk(folder)
        if matches(locations.relative(file.location, folder).split("/"))
    ]


class SourceFinder:
    def __init__(self, split: str | None) -> None:
        self._split = split
        self._used_split = False
        self._passed_over: list[str] = []
        self.warnings: list[str] = []

    async def find(self, sources: Sequence[str]) -> list[FileInfo]:
        found = await map_bounded(self._expand, sources, REQUESTS_AT_ONCE)
        files = [file for some in found for file in some]
        if self._split is not None and not self._used_split:
            raise ShardmillError(
                "--split applies to a saved Hugging Face dataset with several splits, "
                "and no source is one; name the files of that split instead"
            )
        if self._passed_over:
            self.warnings.append(f"not read, as not data: {some_of(sorted(self._passed_over))}")
        counts = Counter(file.location for file in files)
        if repeated := [location for location, count in counts.items() if count > 1]:
            self.warnings.append(f"named more than once, and read each time: {some_of(repeated)}")
        return files

    async def _expand(self, source: str) -> list[FileInfo]:
        if file := await storage.stat(source):
            return [file]
        if files := await storage.walk(source):
            return await self._folder(source, files)
        if not glob.has_magic(source):
            raise StorageError(f"{source} does not exist, or is an empty folder or a pipe")
        matched, folders = await expand_glob(source)
        found = {file.location: [file] for file in self._data_among(matched)}
        for folder in folders:
            found[folder] = await self._folder(folder, await storage.walk(folder))
        if not found:
            raise StorageError(f"no data file matches {source}")
        return [file for location in sorted(found) for file in found[location]]

    def _data_among(self, files: list[FileInfo]) -> list[FileInfo]:
        data = []
        for file in files:
            if _NOT_DATA.fullmatch(locations.name(file.location)):
                self._passed_over.append(file.location)
            else:
                data.append(file)
        return data

    async def _folder(self, folder: str, files: list[FileInfo]) -> list[FileInfo]:
        shown = {
            file.location: file
            for file in sorted(files, key=lambda file: file.location)
            if not is_hidden(locations.relative(file.location, folder))
        }
        saved = [
            locations.parent(location)
            for location in shown
            if locations.name(location) == "dataset_dict.json"
            or (
                locations.name(location) == "state.json"
                and locations.join(locations.parent(location), "dataset_info.json") in shown
            )
        ]
        found: list[FileInfo] = []
        dataset: str | None = None
        for location, file in shown.items():
            if dataset and locations.is_within(location, dataset):
                continue
            # The outermost, as a dataset's splits are datasets too.
            dataset = min((f for f in saved if locations.is_within(location, f)), default=None)
            found += await self._saved(dataset, shown) if dataset else self._data_among([file])
        return found

    async def _saved(self, folder: str, files: dict[str, FileInfo]) -> list[FileInfo]:
        """What `save_to_disk` wrote: its own list of files, without caches or other splits."""
        if splits_file := files.get(locations.join(folder, "dataset_dict.json")):
            content = parse_json_object(await read_small_file(splits_file), splits_file.location)
            split, splits, self._used_split = self._split or "train", content.get("splits"), True
            if not isinstance(splits, list) or split not in splits:
                raise ShardmillError(f"{folder} has the splits {splits!r}; choose one with --split")
            folder = locations.join(folder, split)
        try:
            state = files[locations.join(folder, "state.json")]
            entries = parse_json_object(await read_small_file(state), state.location)["_data_files"]
            return [files[locations.join(folder, entry["filename"])] for entry in entries]
        except (KeyError, TypeError) as error:
            raise DamagedFileError(
                f"the saved dataset {folder} is incomplete ({error} is missing); copy it again"
            ) from None
