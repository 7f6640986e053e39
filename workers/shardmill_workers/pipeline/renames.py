"""Moves a finished output into its place on a file system. Every call blocks.

Each rename leads into or out of the owner's `desk`, a folder that a new owner renames first. So
an old owner, wherever it was paused, can move nothing more. The desk holds:

    new/       the output, until it is in place (after an exchange: the old output)
    old/       what has been moved out of the way
    retired/   `old`, once all of it is there, where files move one by one
"""

import ctypes
import errno
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from shardmill_workers.pipeline import areas
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.local_places import parents_of

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_IMMOVABLE = (errno.EBUSY, errno.EXDEV, errno.EPERM)


def sync(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder that may be written but not read
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def exchange(first: str, second: str) -> bool:
    """Swap two folders in one step. False where that cannot be done, as on NFS and Lustre."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return renameat2 is not None and renameat2(*paths, _RENAME_EXCHANGE) == 0


def stamp(path: str) -> list[int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(path)
        return [status.st_size, status.st_mtime_ns]
    return None


InTheWay = Callable[[Sequence[str], Sequence[str]], Sequence[str]]
"""Given the new and the replaced names: what must go, markers first. Raises if it may not."""


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _files_below(top: str, folder: str = "") -> Iterator[str]:
    for entry in areas.names(os.path.join(top, folder)):
        name = os.path.join(folder, entry)
        yield from _files_below(top, name) if _is_folder(os.path.join(top, name)) else [name]


def _move(names: Iterable[str], source: str, target: str, whole: Collection[str] = ()) -> None:
    """A folder in `whole` moves in one step, if the target lacks it. Never makes `target`."""
    changed = set()
    for name in names:
        if not os.path.lexists(os.path.join(source, name)):
            continue
        for step in (*parents_of(name), name):
            goal = os.path.join(target, step)
            if os.path.lexists(goal):
                if step == name:
                    raise FileExistsError(errno.EEXIST, f"{goal} is in the way")
                continue
            changed.add(os.path.dirname(goal))
            if step == name or step in whole:
                os.rename(os.path.join(source, step), goal)
                break
            os.mkdir(goal)
    for folder in changed:
        sync(folder)


class Renames:
    """`record["files"]` are the output's, markers last, and `record["stamps"]` tell it from any
    other output. A record of version 1 has only the top names, as "entries"."""

    def __init__(self, desk: str, folder: str, record: Document) -> None:
        self._desk, self._folder, self._record = desk, folder, record
        self._files: list[str] = record["files" if "files" in record else "entries"]
        self._replaces: list[str] = record.get("replaces", [])
        self._new, self._old, self._retired = (
            os.path.join(desk, name) for name in ("new", "old", "retired")
        )

    def _holds_output(self, folder: str) -> bool:
        stamps = self._record["stamps"].items()
        return os.path.isdir(folder) and all(
            stamp(os.path.join(folder, name)) == known for name, known in stamps
        )

    def _is_under_way(self) -> bool:
        """Whether there is still an output on the desk, or a part of one."""
        if os.path.isdir(self._retired):
            return any(os.path.lexists(os.path.join(self._new, name)) for name in self._files[-1:])
        return self._holds_output(self._new)

    def is_complete(self) -> bool:
        return not self._is_under_way() and self._holds_output(self._folder)

    def _strangers(self, top: str) -> Iterator[str]:
        """The entries that belong to neither the new output nor the one that it replaces."""
        if not areas.names(top):
            return
        files = {*self._files, *self._replaces}
        folders, waiting = {parent for name in files for parent in parents_of(name)}, [""]
        while waiting:
            folder = waiting.pop()
            for name in (os.path.join(folder, n) for n in areas.names(os.path.join(top, folder))):
                if not _is_folder(os.path.join(top, name)):
                    yield from [] if name in files or name in folders else [name]
                elif name in folders:
                    waiting.append(name)
                else:
                    yield name

    def _return_strangers(self) -> None:
        """What somebody put in the old folder at the moment before it moved."""
        if not os.path.isdir(self._retired) and self._holds_output(self._folder):
            for old in (self._new, self._old) if "files" in self._record else ():
                _move(list(self._strangers(old)), old, self._folder)

    def publish(self, in_the_way: InTheWay) -> bool:
        """Go on from wherever the commit stands, and return whether the output is in place."""
        if self._is_under_way():
            if "files" not in self._record:  # nothing says what it may replace, so it is undone
                return False
            is_inside = self._desk.startswith(os.path.join(self._folder, ""))
            has_split = any(map(os.path.isdir, (self._old, self._retired)))
            is_shared = is_inside or any(self._strangers(self._folder))
            if is_shared or (has_split and os.path.isdir(self._folder)):
                self._move_files(in_the_way)
            else:
                self._move_folder(in_the_way)
        self._return_strangers()
        return self._holds_output(self._folder)

    def _move_folder(self, in_the_way: InTheWay) -> None:
        in_the_way(self._files, self._replaces)
        try:
            if not areas.names(self._folder):
                os.rename(self._new, self._folder)
            elif not exchange(self._new, self._folder):
                os.rename(self._folder, self._old)
                os.rename(self._new, self._folder)
        except OSError as error:
            if error.errno not in _IMMOVABLE or not os.path.isdir(self._folder):
                raise
            self._move_files(in_the_way)
        sync(os.path.dirname(self._folder))

    def _move_files(self, in_the_way: InTheWay) -> None:
        if not os.path.isdir(self._retired):
            names = in_the_way(self._files, self._replaces)
            with suppress(FileExistsError):
                os.mkdir(self._old)
            _move(names, self._folder, self._old)
            self._remove_empty_folders(self._replaces)
            os.rename(self._old, self._retired)
            sync(self._desk)
        count = self._record["plain_files"]
        plain, markers = self._files[:count], self._files[count:]
        unmarked = {parent for name in plain for parent in parents_of(name)}
        unmarked -= {parent for name in markers for parent in parents_of(name)}
        _move(plain, self._new, self._folder, whole=unmarked)
        _move(markers, self._new, self._folder)

    def _remove_empty_folders(self, names: Iterable[str]) -> None:
        for folder in sorted({p for name in names for p in parents_of(name)}, reverse=True):
            with suppress(OSError):
                os.rmdir(os.path.join(self._folder, folder))

    def undo(self, markers_last: Callable[[Iterable[str]], Sequence[str]]) -> None:
        """Put the old output back, unless the new one is wholly in place."""
        if not self._is_under_way():
            self._return_strangers()
            return
        if os.path.isdir(self._retired):
            placed = [n for n in self._files if not os.path.lexists(os.path.join(self._new, n))]
            _move(reversed(placed), self._folder, self._new)
            self._remove_empty_folders(self._files)
            os.rename(self._retired, self._old)
        if not os.path.isdir(self._old):
            return
        if os.path.isdir(self._folder):
            _move(markers_last(_files_below(self._old)), self._old, self._folder)
        else:
            os.rename(self._old, self._folder)
            sync(os.path.dirname(self._folder))
