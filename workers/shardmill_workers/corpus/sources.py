"""Expands files, folders and globs into a list of files, in an order that never varies."""

import asyncio
import glob
import os
import re
from collections import Counter
from collections.abc import Sequence

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus import splits
from shardmill_workers.corpus.listing import (
    REQUESTS_AT_ONCE,
    expand_glob,
    is_hidden,
    refuse_broken,
    walk,
)
from shardmill_workers.corpus.reading.detection import is_named_records
from shardmill_workers.corpus.reading.records import ReadOptions
from shardmill_workers.errors import DamagedFileError, ShardmillError, StorageError, name_some
from shardmill_workers.formats.indexed import MANIFEST_SUFFIX
from shardmill_workers.formats.indexed.provenance import RECORD_SUFFIX
from shardmill_workers.formats.small_files import read_json_object
from shardmill_workers.storage import FileInfo, Listing, locations

_SCRIPT = re.compile(r"\.(py|pyc|ipynb|sh|ya?ml|toml|cfg|png|jpe?g|gif|svg)$", re.IGNORECASE)
_PROSE = re.compile(r"\.(txt|text|md|rst|log)(\.(gz|zst|xz|bz2))?$", re.IGNORECASE)
_OF_A_COPY = re.compile(r"(\.(gz|zst|xz|bz2|bak|orig|part|tmp)|~)+\Z")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice)(\.(md|txt|rst))?|(md5|sha\d*)sums?(\.txt)?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|_(success|metadata|common_metadata|started_\d+|committed_\d+)"
    rf"|.*(\.(bin|idx|md5|sha\d*|crc|lock)|{re.escape(MANIFEST_SUFFIX)}|{re.escape(RECORD_SUFFIX)})",
    re.IGNORECASE | re.DOTALL,
)


def _real_locations(files: Sequence[FileInfo]) -> list[str]:
    return [locations.resolve(file.location) for file in files]


def _is_data(location: str) -> bool:
    return not _NOT_DATA.fullmatch(locations.name(location))


def _refuse_copies(files: Sequence[FileInfo]) -> None:
    """As `gunzip -k`, an editor or a download leaves one beside a file."""
    first: dict[str, FileInfo] = {}
    for file in files:
        if (other := first.setdefault(_OF_A_COPY.sub("", file.location), file)) is not file:
            raise ShardmillError(
                f"{other.location} and {file.location} may hold the same documents; "
                "choose with a glob, or give one glob for each to read both"
            )


class SourceFinder:
    def __init__(self, split: str | None, options: ReadOptions) -> None:
        self._split, self._options = split, options
        self._other_splits: list[str] = []
        self._used_split = False
        self._listed: set[FileInfo] = set()
        """The files of saved datasets, whose split has been chosen."""
        self._passed_over: list[str] = []
        self._twins: list[str] = []
        self.warnings: list[str] = []

    async def find(self, sources: Sequence[str]) -> list[FileInfo]:
        found = await map_bounded(self._expand, sources, REQUESTS_AT_ONCE)
        files = [file for some in found for file in some]
        if self._split not in (None, splits.EVERY_SPLIT) and not self._used_split:
            raise ShardmillError(
                f"no folder or glob among the sources has a split {self._split!r}; "
                "name the files of that split instead of --split"
            )
        if others := name_some(sorted(self._other_splits)):
            self.warnings.append(f"not read, as of another split (see --split): {others}")
        if self._split is None and (held := splits.held_out_among(sources)):
            self.warnings.append(f"read as one with the training data: {name_some(held)}")
        if self._passed_over:
            self.warnings.append(f"not read, as not data: {name_some(sorted(self._passed_over))}")
        if twins := name_some(sorted(self._twins)):
            self.warnings.append(f"not read, as links to files that are read: {twins}")
        counts = Counter(await asyncio.to_thread(_real_locations, files))
        if repeated := [location for location, count in counts.items() if count > 1]:
            self.warnings.append(f"named more than once, and read each time: {name_some(repeated)}")
        return files

    async def _expand(self, source: str) -> list[FileInfo]:
        if file := await storage.stat(source):
            return [file]
        below = await walk(source)
        if below.files or below.broken:
            files, folder = await self._folder(source, below), source
        elif glob.has_magic(source):
            files = await self._glob(source)
            folder = re.split(r"[*?[]", source)[0].rpartition("/")[0]
        else:
            refuse_broken([source] if os.path.islink(source) and not os.path.exists(source) else [])
            raise StorageError(f"{source} does not exist, or is an empty folder or a pipe")
        files = self._one_split(self._one_kind(files, source), folder)
        _refuse_copies(files := await asyncio.to_thread(self._once_each, files))
        return files

    def _one_kind(self, files: list[FileInfo], source: str) -> list[FileInfo]:
        """A downloaded dataset comes with its loading script, notes and lists of URLs."""
        has_records = any(is_named_records(file.location) for file in files)
        may_be_code = self._options.text_unit == "file" and not has_records
        if self._options.input_format == "text" or may_be_code:
            return files
        if not (data := [file for file in files if not _SCRIPT.search(file.location)]):
            return files
        self._passed_over += [file.location for file in files if _SCRIPT.search(file.location)]
        prose = [file.location for file in data if _PROSE.search(file.location)]
        if has_records and prose and self._options.input_format == "auto":
            raise ShardmillError(
                f"{source} has records, and also text that may be no data: {name_some(prose)}. "
                "Choose with a glob, such as '**/*.jsonl'; to read both kinds, give one for each"
            )
        return data

    def _one_split(self, files: list[FileInfo], folder: str) -> list[FileInfo]:
        loose = [file for file in files if file not in self._listed]
        if (chosen := splits.choose(loose, folder, self._split)) is None:
            return files
        others, self._used_split = set(loose) - set(chosen), True
        self._other_splits += [file.location for file in others]
        return [file for file in files if file not in others]

    async def _glob(self, pattern: str) -> list[FileInfo]:
        matched = await expand_glob(pattern)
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
        self._passed_over += [file.location for file in files if not _is_data(file.location)]
        return [file for file in files if _is_data(file.location)]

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
        folders = [folder]
        if splits_file := files.get(locations.join(folder, "dataset_dict.json")):
            content = await read_json_object(splits_file)
            split, known, self._used_split = self._split or "train", content.get("splits"), True
            if not isinstance(known, list) or split not in (*known, splits.EVERY_SPLIT):
                raise ShardmillError(f"{folder} has the splits {known!r}; choose one with --split")
            folders = [
                locations.join(folder, str(s)) for s in ([split] if split in known else known)
            ]
        found = []
        try:
            for own in folders:
                state = files[locations.join(own, "state.json")]
                listed = await read_json_object(state)
                found += [files[locations.join(own, f["filename"])] for f in listed["_data_files"]]
        except (KeyError, TypeError) as error:
            raise DamagedFileError(
                f"the saved dataset {folder} is incomplete ({error} is missing); copy it again"
            ) from None
        self._listed.update(found if splits_file else ())
        return found
