"""What a local destination allows: where its work area can lie, and whether there is room."""

import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas
from shardmill_workers.pipeline.plan import Destination
from shardmill_workers.sizes import format_size
from shardmill_workers.storage import locations
from shardmill_workers.storage.mounts import mounts, refuse_mounted_bucket
from shardmill_workers.storage.scope import is_allowed, require_allowed


def mount_points() -> list[str]:
    return [mount.point for mount in mounts()]


def _can_be_replaced(folder: str) -> bool:
    """Whether a new folder can take this one's place, and nobody be the worse for it."""
    status, user = os.stat(folder), os.geteuid()
    with suppress(OSError):
        if locations.is_within(os.getcwd(), folder):
            return False
    return (
        status.st_uid == user
        and (user == 0 or status.st_gid in (os.getegid(), *os.getgroups()))
        and all(os.access(path, os.W_OK | os.X_OK) for path in (folder, os.path.dirname(folder)))
        and not os.path.ismount(folder)
        and folder not in mount_points()
    )


def choose_area(destination: Destination) -> str:
    folder = destination.folder
    require_allowed(folder)
    refuse_mounted_bucket(folder)
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise StorageError(f"{folder} is a file, not a folder; remove it or choose another name")
    inside, beside = areas.inside(folder, destination.owns), areas.beside(folder)
    if destination.owns is not None or os.path.isdir(inside):
        return inside
    if not is_allowed(os.path.dirname(folder)):  # the folder is itself a root
        return inside
    if os.path.isdir(beside) or not os.path.isdir(folder) or _can_be_replaced(folder):
        return beside
    return inside


def parents_of(name: str) -> list[str]:
    """The folders that a relative name lies in, outermost first."""
    return [name[:at] for at, character in enumerate(name) if character == "/"]


def existing(folder: str, writes: Sequence[str], replaces: Sequence[str]) -> list[str]:
    """The files of these names. A link to a folder on the way counts, and is never followed."""
    mounted = set(mount_points())

    @cache
    def kind(name: str) -> int | None:
        if (path := os.path.join(folder, name)) in mounted:
            raise StorageError(f"cannot write in {folder}: {path} is a mount point")
        with suppress(FileNotFoundError):
            return stat.S_IFMT(os.lstat(path).st_mode)
        return None

    found: dict[str, None] = {}
    replaced_folders = {parent for name in replaces for parent in parents_of(name)}
    for name, is_written in (dict.fromkeys(replaces, False) | dict.fromkeys(writes, True)).items():
        first = next((p for p in parents_of(name) if kind(p) != stat.S_IFDIR), name)
        if kind(first) == stat.S_IFLNK or (first == name and kind(name) == stat.S_IFREG):
            found[first] = None
        elif is_written and kind(first) and first not in found and first not in replaced_folders:
            raise StorageError(
                f"{folder}/{first} is in the way of the output's {name}, and no part of an "
                "earlier output; move it, or choose another destination"
            )
    return list(found)


def make_folders(folder: str) -> list[str]:
    """Return the folders that were missing, deepest first."""
    missing, path = [], folder
    while not os.path.isdir(path):
        missing.append(path)
        path = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    return missing


def copy_permissions(folder: str, successor: str) -> None:
    """Group, mode and ACLs, so that files inherit what they would have in the folder itself."""
    with suppress(OSError):
        os.chown(successor, -1, os.stat(folder).st_gid)
    with suppress(OSError):
        shutil.copystat(folder, successor)


def require_space(folder: str, area: str, needed: int) -> None:
    try:
        disk = os.statvfs(area)
    except OSError:
        return
    free = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
    if disk.f_blocks and free < needed:  # some mounts report no size at all
        raise StorageError(
            f"the disk is too full for {folder}: it needs {format_size(needed)} and "
            f"{format_size(free)} is free; free some space or choose another destination"
        )
