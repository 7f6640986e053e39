"""What a local destination allows: where its work area can lie, and whether there is room."""

import os
import re
import shutil
from contextlib import suppress

from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas
from shardmill_workers.pipeline.plan import Destination
from shardmill_workers.sizes import format_size
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import is_allowed, require_allowed


def mount_points() -> list[str]:
    """Bind mounts too, which `os.path.ismount` can miss."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as table:
        return [
            os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4]))
            for line in table
        ]
    return []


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


def make_folders(folder: str) -> list[str]:
    """Return the folders that were missing, deepest first."""
    missing = []
    while not os.path.isdir(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    if missing:
        for remaining in reversed(range(3)):
            try:
                os.makedirs(missing[0], exist_ok=True)
                break
            except FileNotFoundError:  # a job that failed has just removed the empty parents
                if not remaining:
                    raise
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
