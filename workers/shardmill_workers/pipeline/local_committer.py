"""A destination on a file system: stage, fsync, rename."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from shardmill_workers import storage
from shardmill_workers.concurrency import uninterrupted
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas, documents, local_places
from shardmill_workers.pipeline.committer import RECORD, Committer, marker_rank
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.plan import Staging
from shardmill_workers.pipeline.renames import Renames, stamp, sync
from shardmill_workers.pipeline.written import Written
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.disks import Disk
from shardmill_workers.storage.os_errors import explained

T = TypeVar("T")

_MOST_STAMPS = 16
_SYNCS_AT_ONCE = 8
_LEAST_BULK_BYTES = 256 * MIB
_FILE_SYNC_BYTES = MIB // 4
"""Syncing a file by itself takes about as long as writing this much."""


def _tree(top: str) -> Iterator[tuple[str, list[str]]]:
    def fail(error: OSError) -> None:
        raise error

    return ((folder, files) for folder, _, files in os.walk(top, onerror=fail))


class LocalCommitter(Committer):
    _made: Sequence[str] = ()
    _record: Document | None = None
    _disk: Disk | None = None

    @property
    def _desk(self) -> str:
        return os.path.join(self.area, f"commit-{self.lease.token}")

    async def _blocking(self, work: Callable[[], T]) -> T:
        with explained("write", self.folder):
            return await uninterrupted(asyncio.to_thread(work))

    async def make_area(self) -> None:
        def make() -> None:
            self._made = [*self._made, *local_places.make_folders(self.area)]
            if os.path.islink(self.area):
                raise StorageError(f"{self.area} is a link, not shardmill's own folder; remove it")

        await self._blocking(make)

    async def area_files(self) -> list[storage.FileInfo]:
        def search() -> set[str]:
            found = list(filter(os.path.isdir, areas.around(self.folder)))
            for top, folders, _ in os.walk(self.folder):
                found += [os.path.join(top, name) for name in folders if areas.is_area_name(name)]
                folders[:] = [
                    name
                    for name in folders
                    if self.destination.overwrite  # otherwise any content is refused anyway
                    and not areas.is_area_name(name)
                    and (top != self.folder or areas.is_owned(name, self.destination.owns))
                ]
            return set(found) - {self.area}

        others = await areas.files_in(await asyncio.to_thread(search))
        return others + (await storage.list_folder(self.area)).files

    async def seize(self, state: Document | None) -> Document | None:
        await self._blocking(lambda: self._take_desk(state))
        self._record = await documents.read(await storage.stat(os.path.join(self._desk, RECORD)))
        return self._record

    def _take_desk(self, state: Document | None) -> None:
        for name in areas.names(self.area):
            if not name.startswith("commit-"):
                continue
            taken = os.path.join(self.area, f"commit-{uuid.uuid4().hex}")
            try:
                os.rename(os.path.join(self.area, name), taken)
            except FileNotFoundError:
                continue
            if state and os.path.exists(os.path.join(taken, RECORD)):
                os.rename(taken, self._desk)
                continue
            if state:  # the commit had only just taken the files from the stage
                with suppress(OSError):
                    files = os.path.join(self.area, state["stage"], "files")
                    os.rename(os.path.join(taken, "new"), files)
            areas.remove_tree(taken)

    def _markers_last(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: marker_rank(name, self.destination.markers))

    def _in_the_way(self, writes: Sequence[str], replaces: Sequence[str]) -> list[str]:
        """What the commit moves out of the folder, markers first."""
        entries = [name for name in areas.names(self.folder) if not areas.is_inside_name(name)]
        if entries in ([], ["lost+found"]):
            return []
        if self.destination.owns is None and not self.destination.overwrite:
            raise self.in_use(entries[0])
        found = local_places.existing(self.folder, writes, replaces)
        if found and not self.destination.overwrite:
            raise self.in_use(found[0])
        return self._markers_last(found)[::-1]

    async def survey(self, resumed: Document | None) -> Document:
        names = self.destination.writes, self.destination.replaces
        self.in_the_way = await self._blocking(lambda: self._in_the_way(*names))
        return {}

    async def announce(self, stage: str, names: Sequence[str]) -> None:
        await self._blocking(lambda: self._in_the_way(names, ()))

    async def open_stage(self, stage: str) -> Staging:
        files, scratch = os.path.join(stage, "files"), os.path.join(stage, "scratch")

        def make() -> None:
            for folder in (self._desk, stage, files, scratch, os.path.join(stage, "journal")):
                with suppress(FileExistsError):
                    os.mkdir(folder)
            if self.area == areas.beside(self.folder) and os.path.isdir(self.folder):
                local_places.copy_permissions(self.folder, files)
            staged = sum(
                os.lstat(os.path.join(folder, name)).st_blocks * 512
                for folder, names in _tree(stage)
                for name in names
            )
            needed = self.destination.expected_bytes - staged
            local_places.require_space(self.folder, self.area, needed)

        await self._blocking(make)
        return Staging(files, files, self.destination.markers, scratch)

    async def take_over_syncing(self) -> Callable[[], Awaitable[None]] | None:
        work = self.destination.expected_bytes + _FILE_SYNC_BYTES * len(self.destination.writes)
        if work >= _LEAST_BULK_BYTES:
            self._disk = await asyncio.to_thread(Disk.if_quiet, self.area, work // 4)
        return self._sync_disk if self._disk else None

    async def _sync_disk(self) -> None:
        assert self._disk is not None
        with explained("write", self.folder):
            await asyncio.to_thread(self._disk.sync)

    def _sizes(self, top: str) -> dict[str, int]:
        base = os.path.dirname(self.area)
        paths = (os.path.join(folder, name) for folder, names in _tree(top) for name in names)
        return {locations.relative(path, base): os.lstat(path).st_size for path in paths}

    async def sizes(self, stage: str) -> dict[str, int]:
        return await self._blocking(lambda: self._sizes(stage))

    async def commit(self, stage: str, written: Written, record: Document) -> None:
        def begin() -> None:
            files = os.path.join(stage, "files")
            described = {**record, **self._make_durable(files, written)}
            os.rename(files, os.path.join(self._desk, "new"))
            path = os.path.join(self._desk, RECORD)
            documents.replace_file(path, documents.encode(described), f"{path}.tmp", durable=True)
            self._record = described
            for folder in (self._desk, *map(os.path.dirname, self._made)):
                sync(folder)

        await self.lease.verify()
        await self._blocking(begin)
        assert self._record is not None
        if not await self.finish_commit(stage, self._record):
            raise StorageError(f"{self.folder} changed while it was being committed")

    def _make_durable(self, files: str, written: Written) -> Document:
        """Check and sync the staged output, and describe it for `Renames`."""
        base = os.path.dirname(self.area)
        prefix = locations.relative(files, base) + "/"
        sizes = self._sizes(files)
        self.require_written({n: end for n, end in written.items() if n.startswith(prefix)}, sizes)
        if self._disk is not None:
            self._disk.sync()
        else:
            unsynced = [os.path.join(base, name) for name in sizes if name not in written]
            with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
                list(pool.map(sync, [*unsynced, *(folder for folder, _ in _tree(files))]))
        names = self._markers_last(name.removeprefix(prefix) for name in sizes)
        return {
            "files": names,
            "plain_files": sum(not marker_rank(name, self.destination.markers) for name in names),
            "replaces": self.destination.replaces,
            "stamps": {name: stamp(os.path.join(files, name)) for name in names[-_MOST_STAMPS:]},
        }

    async def finish_commit(self, stage: str, record: Document) -> bool:
        renames = Renames(self._desk, self.folder, record)
        try:
            return await self._blocking(lambda: renames.publish(self._in_the_way))
        except StorageError as error:
            if not await self._blocking(renames.is_complete):
                raise
            self.warn(f"{error}; the output is whole, but a power cut could still take it away")
            return True

    async def withdraw(self, state: Document) -> None:
        def undo(record: Document) -> None:
            try:
                Renames(self._desk, self.folder, record).undo(self._markers_last)
            except OSError as error:
                raise StorageError(
                    f"cannot put the old {self.folder} back ({error.strerror}); "
                    f"what is missing from it lies in {self._desk}"
                ) from error
            os.unlink(os.path.join(self._desk, RECORD))
            self._record = None
            areas.remove_tree(self._desk)

        if (record := self._record) is not None:
            await self._blocking(lambda: undo(record))

    async def leave(self) -> None:
        self._disk = None
        await areas.remove_if_empty([self._desk, self.area, *self._made])
