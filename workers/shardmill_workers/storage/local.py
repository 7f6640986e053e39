"""Local files. Needs neither `flock` nor `fallocate`, which NFS and Lustre may lack."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby

from aiofiles.base import wrap as in_thread

from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage.base import (
    ByteRange,
    FileInfo,
    Listing,
    Store,
    Traits,
    Writer,
    changed,
    cut_short,
)
from shardmill_workers.storage.local_writer import LocalWriter
from shardmill_workers.storage.mounts import is_bucket
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.scope import count_traffic

_ABSENT = (FileNotFoundError, NotADirectoryError)


def _describe(path: str, status: os.stat_result) -> FileInfo:
    # The inode and ctime give away a change that kept the size and restored the mtime.
    identity = f"{status.st_ino} {status.st_ctime_ns}"
    if is_bucket(status.st_dev):  # each mount makes both up, and may forget them at any time
        identity = "0 0"
    version = f"{status.st_mtime_ns} {identity}"
    return FileInfo(path, status.st_size, version, status.st_mtime)


def _stat(path: str) -> FileInfo | None:
    with explained("read", path), suppress(*_ABSENT):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return _describe(path, status)
    return None


def _leads_nowhere(link: os.DirEntry[str]) -> bool:
    try:
        link.stat()
    except OSError as error:
        return isinstance(error, _ABSENT) or error.errno == errno.ELOOP
    return False


def _list_folder(path: str) -> Listing:
    files, folders, broken = [], [], []
    with explained("list", path), suppress(*_ABSENT), os.scandir(path) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_symlink() and _leads_nowhere(entry):
                broken.append(entry.path)
            elif entry.is_dir():
                folders.append(entry.path)
            elif file := _stat(entry.path):
                files.append(file)
    return Listing(files, folders, tuple(broken))


def walk_tree(path: str, admit: Callable[[str], None] | None = None, at_once: int = 1) -> Listing:
    """The files and broken links at any depth. `admit` may refuse a folder before it is listed."""
    files, broken, seen = list[FileInfo](), list[str](), set()
    waiting, linked = [path], list[str]()
    with ThreadPoolExecutor(at_once) as threads:
        while waiting or linked:
            if not waiting:  # links come last, so that a folder with two names goes by its own
                waiting, linked = linked, []
            fresh = []
            for folder in waiting:
                if admit:
                    admit(folder)
                if (real := os.path.realpath(folder)) not in seen:
                    seen.add(real)
                    fresh.append(folder)
            waiting = []
            for listing in (threads.map if at_once > 1 else map)(_list_folder, fresh):
                files += listing.files
                broken += listing.broken
                for folder in listing.folders:
                    (linked if os.path.islink(folder) else waiting).append(folder)
    return Listing(sorted(files, key=lambda file: file.location), [], sorted(broken))


def _read_exactly(descriptor: int, part: ByteRange) -> memoryview:
    data = os.pread(descriptor, part.length, part.offset)
    while len(data) < part.length:
        more = os.pread(descriptor, part.length - len(data), part.offset + len(data))
        if not more:
            raise cut_short(part.file.location, part.offset + part.length)
        data += more
    return memoryview(data)


def _read_ranges(ranges: Sequence[ByteRange]) -> list[memoryview]:
    blocks: list[memoryview] = []
    for file, parts in groupby(ranges, key=lambda part: part.file):
        with explained("read", file.location):
            descriptor = os.open(file.location, os.O_RDONLY)
            try:
                try:
                    blocks += [_read_exactly(descriptor, part) for part in parts]
                finally:  # after the read, so that a change during it is seen too
                    _require_unchanged(descriptor, file)
            finally:
                os.close(descriptor)
    return blocks


def _require_unchanged(descriptor: int, file: FileInfo) -> None:
    now = _describe(file.location, os.fstat(descriptor))
    if now == file:
        return
    same_mtime, *same_identity = map(str.__eq__, now.version.split(), file.version.split())
    # Either alone can change harmlessly: the ctime by chmod or a link, the inode on FUSE mounts.
    if now.size != file.size or not same_mtime or not any(same_identity):
        raise changed(file.location)


def _delete(paths: Sequence[str]) -> None:
    for path in paths:
        with explained("remove", path), suppress(*_ABSENT):
            os.unlink(path)


class LocalStore(Store):
    traits = Traits(
        writes_at_offsets=True,
        window_bytes=4 * MIB,
        windows_ahead=2,
        gap_bytes=16 * KIB,
        writer_bytes=0,
    )

    async def stat(self, location: str) -> FileInfo | None:
        count_traffic()
        return await in_thread(_stat)(location)

    async def list_folder(self, location: str) -> Listing:
        count_traffic()
        return await in_thread(_list_folder)(location)

    async def walk(self, location: str) -> list[FileInfo]:
        count_traffic()
        return (await in_thread(walk_tree)(location)).files

    async def read_ranges(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        count_traffic(requests=len(ranges), bytes_read=sum(part.length for part in ranges))
        return await in_thread(_read_ranges)(ranges)

    def create(self, location: str, size: int | None) -> Writer:
        return LocalWriter(location, offset=0, whole=True)

    def write_at(self, location: str, offset: int) -> Writer:
        return LocalWriter(location, offset, whole=False)

    async def delete(self, locations: Sequence[str]) -> None:
        await in_thread(_delete)(locations)
