"""The mounted file systems, and which of them are buckets that only look like disks."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from shardmill_workers.errors import StorageError
from shardmill_workers.storage import locations

MOUNT_TABLE = "/proc/self/mountinfo"

_ESCAPE = re.compile(r"\\([0-7]{3})")  # of white space, the backslash and #
_SCHEMES = {
    "mountpoint-s3": "s3",
    "s3fs": "s3",
    "gcsfuse": "gs",
    "blobfuse": "az",
    "blobfuse2": "az",
}


class Mount(NamedTuple):
    device: int
    root: str
    """The folder of the file system that is mounted; not `/` in a container's share of it."""
    point: str
    kind: str
    source: str
    options: list[str]

    @property
    def bucket_driver(self) -> str | None:
        """Some give their name as FUSE's subtype, and some in place of a device."""
        family, _, subtype = self.kind.partition(".")
        names = (subtype, self.source) if family == "fuse" else ()
        return next((name for name in names if name in _SCHEMES), None)


def mounts(table: str | None = None) -> list[Mount]:
    """In the order of their mounting. Bind mounts too, which `os.path.ismount` can miss."""
    with suppress(OSError), open(table or MOUNT_TABLE, "rb") as lines:
        return [_parse(os.fsdecode(line).rstrip("\n").split(" ")) for line in lines]
    return []


def _parse(fields: list[str]) -> Mount:
    kind, source, options = fields[fields.index("-", 6) + 1 :][:3]
    root, point, kind, source = (
        _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
        for field in (*fields[3:5], kind, source)
    )
    device = os.makedev(*map(int, fields[2].split(":")))
    return Mount(device, root, point, kind, source, options.split(","))


@cache
def is_bucket(device: int) -> bool:
    return any(mount.device == device and mount.bucket_driver for mount in mounts())


def mount_of(real_path: str) -> Mount | None:
    above = [mount for mount in reversed(mounts()) if locations.is_within(real_path, mount.point)]
    return max(above, key=lambda mount: len(mount.point), default=None)


def refuse_mounted_bucket(path: str) -> None:
    """An output is written at many offsets at once, and then renamed into place.

    Mountpoint can do neither. The others rename a folder object by object, and fail or lose bytes
    when two machines write one file.
    """
    real = os.path.realpath(path)
    mount = mount_of(real)
    if mount is None or (driver := mount.bucket_driver) is None:
        return
    bucket = mount.source
    if driver == bucket:  # gcsfuse then shows every bucket as a folder; the others tell no name
        bucket = {"gs": "", "s3": "BUCKET", "az": "CONTAINER"}[_SCHEMES[driver]]
    parts = (bucket, mount.root.strip("/"), locations.relative(real, mount.point))
    raise StorageError(
        f"cannot write {path}: {mount.point} is a bucket, mounted by {driver}, where an output "
        f"cannot be made to appear whole; write to {_SCHEMES[driver]}://"
        f"{'/'.join(filter(None, parts))} instead (adding the prefix, if only one is mounted)"
    )
