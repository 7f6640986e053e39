"""Moves a finished output into its place on a file system. Every call blocks.

Each rename leads into or out of the owner's `desk`, a folder that a new owner renames first. So
an old owner, wherever it was paused, can move nothing more. The desk holds:

    new/       the output, until it is in place (after an exchange: the old output)
    old/       what has been moved out of the way
    retired/   `old`, once all of it is there, where entries move one by one
"""

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardmill_workers.pipeline import areas
from shardmill_workers.pipeline.documents import Document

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


class Renames:
    """`record["entries"]` are the output's top names, markers last; `record["stamps"]` tell it
    from any other output."""

    def __init__(self, desk: str, folder: str, record: Document) -> None:
        self._desk, self._folder, self._record = desk, folder, record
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
            return bool(areas.names(self._new))
        return self._holds_output(self._new)

    def is_complete(self) -> bool:
        return not self._is_under_way() and self._holds_output(self._folder)

    def publish(self, old_entries: Callable[[], Sequence[str]]) -> bool:
        """Go on from wherever the commit stands, and return whether the output is in place."""
        if self._is_under_way():
            is_inside = self._desk.startswith(os.path.join(self._folder, ""))
            has_split = any(map(os.path.isdir, (self._old, self._retired)))
            if is_inside or (has_split and os.path.isdir(self._folder)):
                self._move_entries(old_entries)
            else:
                self._move_folder(old_entries)
        return self._holds_output(self._folder)

    def _move_folder(self, old_entries: Callable[[], Sequence[str]]) -> None:
        old_entries()  # raises if there are some, and they may not be replaced
        try:
            if not areas.names(self._folder):
                os.rename(self._new, self._folder)
            elif not exchange(self._new, self._folder):
                os.rename(self._folder, self._old)
                os.rename(self._new, self._folder)
        except OSError as error:
            if error.errno not in _IMMOVABLE or not os.path.isdir(self._folder):
                raise
            self._move_entries(old_entries)
        sync(os.path.dirname(self._folder))

    def _move_entries(self, old_entries: Callable[[], Sequence[str]]) -> None:
        if not os.path.isdir(self._retired):
            names = old_entries()
            with suppress(FileExistsError):
                os.mkdir(self._old)
            self._move(names, self._folder, self._old)
            os.rename(self._old, self._retired)
            sync(self._desk)
        entries, plain = self._record["entries"], self._record["plain_entries"]
        for names in (entries[:plain], entries[plain:]):
            self._move(names, self._new, self._folder)

    def _move(self, names: Sequence[str], source: str, target: str) -> None:
        for name in names:
            origin, goal = os.path.join(source, name), os.path.join(target, name)
            if os.path.lexists(origin):
                if os.path.lexists(goal):
                    raise FileExistsError(errno.EEXIST, f"{goal} is in the way")
                os.rename(origin, goal)
        if names:
            sync(self._folder)

    def undo(self, markers_last: Callable[[Sequence[str]], Sequence[str]]) -> None:
        """Put the old output back, unless the new one is wholly in place."""
        if not self._is_under_way():
            return
        if os.path.isdir(self._retired):
            placed = set(self._record["entries"]) - set(areas.names(self._new))
            names = [name for name in reversed(self._record["entries"]) if name in placed]
            self._move(names, self._folder, self._new)
            os.rename(self._retired, self._old)
        if not os.path.isdir(self._old):
            return
        if os.path.isdir(self._folder):
            self._move(markers_last(areas.names(self._old)), self._old, self._folder)
        else:
            os.rename(self._old, self._folder)
            sync(os.path.dirname(self._folder))
