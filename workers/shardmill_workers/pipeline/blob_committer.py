"""A destination on a blob store, which cannot rename.

In a fresh one, files go straight to their places and only the markers are staged. Where there is
something to lose, all is staged, and copied on the server once it has passed its checks.
"""

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from itertools import groupby

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas, documents, journal
from shardmill_workers.pipeline.committer import RECORD, Committer, marker_rank
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.lease import LEASE_SECONDS
from shardmill_workers.pipeline.plan import Staging
from shardmill_workers.pipeline.written import Written
from shardmill_workers.storage import FileInfo, locations

_COPIES_AT_ONCE = 16
_BLANK = "blank-"


def _cannot_be_undone(record: Document) -> bool:
    return "copies" in record or "replaced" in record


class BlobCommitter(Committer):
    """The record's "markers" give their sizes. Its "copies" and "stale" are what must be copied
    and removed before them; once that is done, the record is written again without."""

    _is_staged = _is_a_file = False
    _old: set[str]
    _listed: dict[str, FileInfo] | None = None
    _record: Document | None = None
    _earlier_owner_seen_at: float | None = None

    def _at(self, name: str) -> str:
        return locations.join(self.folder, name)

    def _is_marker(self, name: str) -> bool:
        return marker_rank(name, self.destination.markers) > 0

    async def _list(self, *, all_areas: bool = False) -> dict[str, FileInfo]:
        """The work area and what the job owns; a shared folder may hold a great deal more."""
        if self.destination.owns is None:
            files = await storage.walk(self.folder)
        else:
            files, folders, _ = await storage.list_folder(self.folder)
            wanted = [
                folder
                for folder in folders
                if folder == self.area
                or (all_areas and areas.is_inside_name(locations.name(folder)))
                or areas.is_owned(locations.name(folder), self.destination.owns)
            ]
            for found in await map_bounded(storage.walk, wanted, 16):
                files += found
        return {locations.relative(file.location, self.folder): file for file in files}

    async def _first_listing(self) -> dict[str, FileInfo]:
        """Shared by the steps before any task runs."""
        if self._listed is None:
            self._listed, file = await asyncio.gather(
                self._list(all_areas=True), storage.stat(self.folder)
            )
            self._is_a_file = file is not None
        return self._listed

    def _owned(self, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
        owns = self.destination.owns
        return {name: file for name, file in listed.items() if areas.is_owned(name, owns)}

    async def area_files(self) -> list[FileInfo]:
        self._listed = None
        around = areas.files_in({self.area, *areas.around(self.folder)})
        listed, found = await asyncio.gather(self._first_listing(), around)
        for file in listed.values():
            if areas.is_area_name(locations.name(locations.parent(file.location))):
                found.append(file)
        self.is_area_new = len(set(found)) == 1 == len(self._below(self.area, "", listed))
        if not self.is_area_new:  # an earlier owner may write until its lease is revoked
            self._listed = None
        return found

    async def seize(self, state: Document | None) -> Document | None:
        if state is None:
            return None
        files = {
            locations.relative(file.location, self.area): file
            for file in (await self._first_listing()).values()
            if locations.parent(file.location) == self.area and file.location != self.lease.location
        }
        self._earlier_owner_seen_at = max((file.modified for file in files.values()), default=0)
        self._record = await documents.read(files.get(RECORD))
        blanks = self._below(self.area, f"{state['stage']}/{_BLANK}", await self._first_listing())
        await storage.delete([file.location for file in blanks.values()])
        return self._record

    def _below(self, folder: str, start: str, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
        """The objects of a folder whose names start so, by the rest of their names."""
        start = f"{locations.relative(folder, self.folder)}/{start}"
        return {n.removeprefix(start): file for n, file in listed.items() if n.startswith(start)}

    def _is_foreign(self, name: str, file: FileInfo) -> bool:
        """Whether an object that is not the old output's came from outside the earlier job."""
        if (seen_at := self._earlier_owner_seen_at) is None:
            return False
        is_early_marker = self._is_marker(name) and self._record is None
        return is_early_marker or file.modified > seen_at + 2 * LEASE_SECONDS

    async def _written(self, state: Document, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
        """The objects outside the work area that the job of this state may have written."""
        stage = locations.join(self.area, state["stage"])
        lists = await map_bounded(documents.read, self._below(stage, "names/", listed).values(), 8)
        names = {name for found in (state, *lists) if found for name in found.get("names", ())}
        if state.get("version") == 1:  # it announced nothing, and wrote over the "old" objects
            entries = await journal.read_entries(self._below(stage, "journal/", listed).values())
            names = {*self.destination.writes, *(n for entry in entries for n in entry.written)}
        return {
            name: file
            for name, file in self._owned(listed).items()
            if name in names and state.get("old", {}).get(name) != file.version
        }

    async def may_resume(self, state: Document) -> bool:
        written = await self._written(state, await self._first_listing())
        return not any(self._is_foreign(name, file) for name, file in written.items())

    def _require_free(self, names: Iterable[str]) -> list[str]:
        found = [name for name in dict.fromkeys(names) if name in self._old]
        if found and not self.destination.overwrite:
            raise self.in_use(found[0])
        return found

    async def survey(self, resumed: Document | None) -> Document:
        destination, owned = self.destination, self._owned(await self._first_listing())
        self._is_staged = resumed.get("is_staged", False) if resumed else bool(owned)
        is_all_old = self._is_staged or not resumed
        self._old = set(owned) if is_all_old else set()
        self._require_free(self._old if destination.owns is None else ())
        self.in_the_way = self._require_free([*destination.replaces, *destination.writes])
        if not owned and self._is_a_file:
            raise StorageError(
                f"{self.folder} is a file, not a folder; remove it or choose another name"
            )
        self._listed = self._earlier_owner_seen_at = None
        return {
            "is_staged": self._is_staged,
            "names": () if self._is_staged else destination.writes,
        }

    async def open_stage(self, stage: str) -> Staging:
        files = locations.join(stage, "files") if self._is_staged else self.folder
        markers, scratch = locations.join(stage, "markers"), locations.join(stage, "scratch")
        return Staging(files, markers, self.destination.markers, scratch)

    async def announce(self, stage: str, names: Sequence[str]) -> None:
        self._require_free(names)
        if names and not self._is_staged:
            file = f"{locations.name(stage)}/names/{uuid.uuid4().hex}.json"
            await self.lease.write(file, {"names": names})

    async def sizes(self, stage: str) -> dict[str, int]:
        return {name: file.size for name, file in (await self._list()).items()}

    async def commit(self, stage: str, written: Written, record: Document) -> None:
        scratch = f"{locations.relative(stage, self.folder)}/scratch/"
        output = {name: end for name, end in written.items() if not name.startswith(scratch)}
        listed = await self._list()
        if locations.relative(self.lease.location, self.folder) not in listed:
            raise self.lease.lost()
        self.require_written(output, {name: file.size for name, file in listed.items()})
        ours = {name: listed[name] for name in output}
        copies, markers = self._below(stage, "files/", ours), self._below(stage, "markers/", ours)
        self._old = set(self._owned(listed)) - set(output)
        replaced = self._require_free([*self.destination.replaces, *copies, *markers])
        record = {
            **record,
            "markers": {n: f.size for n, f in markers.items()},
            "objects": len(output),
        }
        if replaced or copies:
            stale = [name for name in replaced if name not in copies and name not in markers]
            record |= {"copies": list(copies), "stale": stale}
        self._record = record
        await self.lease.write(RECORD, record)
        await self._publish(stage, record, listed)

    async def _delete(self, names: list[str]) -> None:
        for are_markers in (True, False):
            if doomed := [self._at(n) for n in names if self._is_marker(n) == are_markers]:
                await self.lease.verify()
                await storage.delete(doomed)

    async def _copy(self, sources: dict[str, FileInfo]) -> None:
        def rank(name: str) -> int:
            return marker_rank(name, self.destination.markers)

        store = storage.blob_store(self.folder)
        for _, names in groupby(sorted(sources, key=rank), key=rank):
            await map_bounded(
                lambda name: store.copy(sources[name], self._at(name)), names, _COPIES_AT_ONCE
            )

    async def _blank(self, stage: str, markers: list[str]) -> None:
        """Empty old markers, by copying an object that a new owner removes first.

        A deletion could not be called back, and might hit the marker of that owner.
        """
        blank = FileInfo(locations.join(stage, _BLANK + self.lease.token), 0, "")
        await storage.blob_store(stage).put(blank.location, [b""])
        await self.lease.verify()
        for marker in sorted(markers, key=lambda n: -marker_rank(n, self.destination.markers)):
            await self._copy({marker: blank})

    async def _publish(self, stage: str, record: Document, listed: dict[str, FileInfo]) -> None:
        markers, left = self._below(stage, "markers/", listed), self._unpublished(record, listed)
        self._listed = None
        try:
            if "copies" in record:
                if old_markers := [name for name in left if name in listed]:
                    await self._blank(stage, old_markers)
                await self._delete([name for name in record["stale"] if name in listed])
                files = self._below(stage, "files/", listed)
                await self._copy({name: files[name] for name in record["copies"]})
                record = {k: v for k, v in record.items() if k not in ("copies", "stale")}
                await self.lease.write(RECORD, record := record | {"replaced": True})
                self._record = record
            await self._copy({name: markers[name] for name in left})
        except StorageError as error:
            if not _cannot_be_undone(record):
                raise
            raise StorageError(
                f"{error}; the new output is whole in {stage}, and the same job, run again, "
                "moves it into place"
            ) from error

    def _unpublished(self, record: Document, listed: dict[str, FileInfo]) -> list[str]:
        return [
            name
            for name, size in record["markers"].items()
            if "copies" in record or name not in listed or listed[name].size != size
        ]

    async def finish_commit(self, stage: str, record: Document) -> bool:
        listed = await self._first_listing()
        left, copies = self._unpublished(record, listed), record.get("copies", ())
        if len({*self._owned(listed), *left, *copies}) < record["objects"]:
            return False
        for folder, names in (("markers/", left), ("files/", copies)):
            if not self._below(stage, folder, listed).keys() >= set(names):
                return False
        if left:  # a large object is copied in parts
            await self.abort_uploads()
        await self._publish(stage, record, listed)
        return True

    async def withdraw(self, state: Document) -> None:
        listed, _ = await asyncio.gather(self._list(), self.abort_uploads())
        self._listed, record = listed, self._record
        if record is not None and _cannot_be_undone(record):
            await self.finish_commit(locations.join(self.area, state["stage"]), record)
        elif record is None or self._unpublished(record, listed):
            written = await self._written(state, listed)
            if any(self._is_foreign(name, file) for name, file in written.items()):
                written = {}  # somebody has put an output of their own here since
            begun = [name for name in (record or {}).get("markers", ()) if name in listed]
            await self._delete([*{*begun, *written}])
        self._listed = None
        if record is not None:
            # The state goes first: without the record, it would call a whole output unfinished.
            for name in (areas.STATE, RECORD):
                await storage.delete([locations.join(self.area, name)])
            self._record = None

    async def abort_uploads(self) -> None:
        def is_ours(location: str) -> bool:
            name = locations.relative(location, self.folder)
            in_area = locations.is_within(location, self.area)
            return in_area or areas.is_owned(name, self.destination.owns)

        try:
            await storage.blob_store(self.folder).abort_uploads(self.folder, is_ours)
        except StorageError as error:
            self.warn(f"{error}; unfinished uploads may be left, for a lifecycle rule to end")
