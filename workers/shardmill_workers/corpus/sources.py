"""Expands files, folders and globs into a list of files, in an order that never varies."""

import asyncio
import glob
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus import listing
from shardmill_workers.corpus.listing import (
    REQUESTS_AT_ONCE,
    is_hidden,
    refuse_broken,
    some_of,
    walk,
)
from shardmill_workers.errors import DamagedFileError, ShardmillError, StorageError
from shardmill_workers.formats.indexed import MANIFEST_SUFFIX
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, Listing, locations

__all__ = ["REQUESTS_AT_ONCE", "SourceFinder", "is_hidden", "some_of"]

_LARGEST_JSON_FILE = 64 * MIB
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|(md5|sha\d*)sums?(\.txt)?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|_(success|metadata|common_metadata|started_\d+|committed_\d+)"
    rf"|.*(\.(bin|idx|md5|sha\d*|crc|lock)|{re.escape(MANIFEST_SUFFIX)})",
    re.IGNORECASE | re.DOTALL,
)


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
    return (await listing.expand_glob(pattern))[:2]


def _real_locations(files: Sequence[FileInfo]) -> list[str]:
    return [locations.resolve(file.location) for file in files]


def _is_data(location: str) -> bool:
    return not _NOT_DATA.fullmatch(locations.name(location))


class SourceFinder:
    def __init__(self, split: str | None) -> None:
        self._split = split
        self._used_split = False
        self._passed_over: list[str] = []
        self._twins: list[str] = []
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
        if twins := some_of(sorted(self._twins)):
            self.warnings.append(f"not read, as links to files that are read: {twins}")
        counts = Counter(await asyncio.to_thread(_real_locations, files))
        if repeated := [location for location, count in counts.items() if count > 1]:
            self.warnings.append(f"named more than once, and read each time: {some_of(repeated)}")
        return files

    async def _expand(self, source: str) -> list[FileInfo]:
        if file := await storage.stat(source):
            return [file]
        below = await walk(source)
        if below.files or below.broken:
            files = await self._folder(source, below)
        elif glob.has_magic(source):
            files = await self._glob(source)
        else:
            refuse_broken([source] if os.path.islink(source) and not os.path.exists(source) else [])
            raise StorageError(f"{source} does not exist, or is an empty folder or a pipe")
        return await asyncio.to_thread(self._once_each, files)

    async def _glob(self, pattern: str) -> list[FileInfo]:
        matched = await listing.expand_glob(pattern)
        refuse_broken(filter(_is_data, matched.broken))
        found = {file.location: [file] for file in self._data_among(matched.files)}
        for folder in matched.folders:
            found[folder] = await self._folder(folder, await walk(folder))
        if not found:
            raise StorageError(f"no data file matches {pattern}")
        return [file for location in sorted(found) for file in found[location]]

    def _once_each(self, files: list[FileInfo]) -> list[FileInfo]:
        """Leave out a link such as `latest.jsonl`, which names one of the other files again."""
        first: dict[str, FileInfo] = {}
        for file in sorted(files, key=lambda file: os.path.islink(file.location)):
            if first.setdefault(locations.resolve(file.location), file) is not file:
                self._twins.append(file.location)
        kept = set(first.values())
        return [file for file in files if file in kept]

    def _data_among(self, files: list[FileInfo]) -> list[FileInfo]:
        data = []
        for file in files:
            if not _is_data(file.location):
                self._passed_over.append(file.location)
            else:
                data.append(file)
        return data

    async def _folder(self, folder: str, below: Listing) -> list[FileInfo]:
        refuse_broken(
            link
            for link in below.broken
            if _is_data(link) and not is_hidden(locations.relative(link, folder))
        )
        shown = {
            file.location: file
            for file in sorted(below.files, key=lambda file: file.location)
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
