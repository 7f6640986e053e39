"""A destination on a blob store, which cannot rename: files go to their places, markers last."""

import asyncio
from itertools import groupby

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas, documents
from shardmill_workers.pipeline.claim import LEASE_SECONDS
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.fence import Written
from shardmill_workers.pipeline.plan import Staging
from shardmill_workers.pipeline.site import RECORD, Site, marker_rank
from shardmill_workers.storage import FileInfo, locations

_COPIES_AT_ONCE = 8


class BlobSite(Site):
    """The state's "old" gives the version of each object that was there before the job."""

    _old: dict[str, str]
    _listed: dict[str, FileInfo] | None = None
    _record: Document | None = None
    _earlier_owner_seen_at: float | None = None

    def _at(self, name: str) -> str:
        return locations.join(self.folder, name)

    def _is_marker(self, name: str) -> bool:
        return marker_rank(name, self.destination.markers) > 0

    async def _list(self) -> dict[str, FileInfo]:
        """The work area and what the job owns; a shared folder may hold a great deal more."""
        if self.destination.owns is None:
            files = await storage.walk(self.folder)
        else:
            files, folders, _ = await storage.list_folder(self.folder)
            wanted = [
                folder
                for folder in folders
                if folder == self.area
                or areas.is_owned(locations.name(folder), self.destination.owns)
            ]
            for found in await map_bounded(storage.walk, wanted, 16):
                files += found
        return {locations.relative(file.location, self.folder): file for file in files}

    async def _first_listing(self) -> dict[str, FileInfo]:
        """Shared by the steps before any task runs."""
        if self._listed is None:
            self._listed = await self._list()
        return self._listed

    def _owned(self, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
        owns = self.destination.owns
        return {name: file for name, file in listed.items() if areas.is_owned(name, owns)}

    async def make_area(self) -> None:
        self._listed = None

    async def areas_within(self) -> list[str]:
        parents = {locations.parent(f.location) for f in (await self._first_listing()).values()}
        found = [folder for folder in parents if areas.is_area_name(locations.name(folder))]
        return (
            found if self.destination.owns is None else found + await areas.in_folder(self.folder)
        )

    async def seize(self, state: Document | None) -> Document | None:
        if state is None:
            return None
        self._listed = None  # the earlier owner may have written until its claim went
        files = {
            locations.relative(file.location, self.area): file
            for file in (await self._first_listing()).values()
            if locations.parent(file.location) == self.area and file.location != self.claim.location
        }
        self._earlier_owner_seen_at = max((file.modified for file in files.values()), default=0)
        self._record = await documents.read(files.get(RECORD))
        return self._record

    def _is_foreign(self, name: str, file: FileInfo) -> bool:
        """Whether an object that is not the old output's came from outside the earlier job."""
        if (seen_at := self._earlier_owner_seen_at) is None:
            return False
        is_early_marker = self._is_marker(name) and self._record is None
        return is_early_marker or file.modified > seen_at + 2 * LEASE_SECONDS

    def _changed(self, state: Document, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
        owned = self._owned(listed).items()
        return {name: file for name, file in owned if state["old"].get(name) != file.version}

    async def may_resume(self, state: Document) -> bool:
        changed = self._changed(state, await self._first_listing())
        return not any(self._is_foreign(name, file) for name, file in changed.items())

    async def survey(self, resumed: Document | None) -> Document:
        owned = self._owned(await self._first_listing())
        self._old = resumed["old"] if resumed else {n: file.version for n, file in owned.items()}
        if not self.destination.overwrite:
            if left := next((name for name in self._old if name in owned), None):
                raise self.in_use(left)
            if not owned and await storage.stat(self.folder):
                raise StorageError(
                    f"{self.folder} is a file, not a folder; remove it or choose another name"
                )
        elif self.destination.clears_first and not resumed:
            await self._delete(list(owned))
            self._old = {}
        self.old_markers = tuple(self._at(name) for name in self._old if self._is_marker(name))
        self._listed = self._earlier_owner_seen_at = None
        return {"old": self._old}

    async def open_stage(self, stage: str) -> Staging:
        markers, scratch = locations.join(stage, "markers"), locations.join(stage, "scratch")
        return Staging(self.folder, markers, self.destination.markers, scratch)

    async def sizes(self, stage: str) -> dict[str, int]:
        return {name: file.size for name, file in (await self._list()).items()}

    async def commit(self, stage: str, written: Written, record: Document) -> None:
        staged = locations.relative(stage, self.folder)
        output = {n: end for n, end in written.items() if not n.startswith(f"{staged}/scratch/")}
        listed = await self._list()
        self.require_written(output, {name: file.size for name, file in listed.items()})
        markers = {
            name.removeprefix(f"{staged}/markers/"): listed[name]
            for name in output
            if name.startswith(f"{staged}/markers/")
        }
        stale = [name for name in self._old if name in listed and name not in output]
        await self._delete(stale)
        await self.claim.verify()
        sizes = {name: file.size for name, file in markers.items()}
        self._record = {**record, "markers": sizes, "objects": len(output)}
        await self.claim.write(RECORD, self._record)
        await self._publish(markers)

    async def _delete(self, names: list[str]) -> None:
        for are_markers in (True, False):
            if doomed := [self._at(n) for n in names if self._is_marker(n) == are_markers]:
                await self.claim.verify()
                await storage.delete(doomed)

    async def _publish(self, markers: dict[str, FileInfo]) -> None:
        def rank(name: str) -> int:
            return marker_rank(name, self.destination.markers)

        store = storage.blob_store(self.folder)
        for _, names in groupby(sorted(markers, key=rank), key=rank):
            await map_bounded(
                lambda name: store.copy(markers[name], self._at(name)), names, _COPIES_AT_ONCE
            )

    def _unpublished(self, record: Document, listed: dict[str, FileInfo]) -> list[str]:
        sizes = record["markers"].items()
        return [name for name, size in sizes if name not in listed or listed[name].size != size]

    async def finish_commit(self, stage: str, record: Document) -> bool:
        listed, staged = await self._first_listing(), locations.relative(stage, self.folder)
        left = {name: f"{staged}/markers/{name}" for name in self._unpublished(record, listed)}
        if len(self._owned(listed)) + len(left) < record["objects"]:
            return False
        if not all(source in listed for source in left.values()):
            return False
        self._listed = None
        if left:  # a large marker is copied in parts
            await self.abort_uploads()
        await self._publish({name: listed[source] for name, source in left.items()})
        return True

    async def withdraw(self, state: Document) -> None:
        listed, _ = await asyncio.gather(self._list(), self.abort_uploads())
        if self._record is None or self._unpublished(self._record, listed):
            changed = self._changed(state, listed)
            if any(self._is_foreign(name, file) for name, file in changed.items()):
                changed = {}  # somebody has put an output of their own here since
            begun = [name for name in (self._record or {}).get("markers", ()) if name in listed]
            await self._delete([*{*begun, *changed}])
        self._listed = None
        if self._record is not None:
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

    async def leave(self) -> None:
        """A blob store has no folders."""
