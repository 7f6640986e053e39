"""Turns the operating system's errors into messages with a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from shardmill_workers.errors import StorageError

_LACKING = "the file system cannot do that; if it is a mounted bucket, give the bucket's URL"
_REMEDIES = {
    errno.ENOSYS: _LACKING,
    errno.EOPNOTSUPP: _LACKING,
    errno.ENOSPC: "the disk is full; free some space or choose another destination",
    errno.EDQUOT: "the disk quota is used up; free some space or choose another destination",
    errno.EFBIG: "the file is larger than this file system or `ulimit -f` allows",
    errno.EACCES: "permission denied; check the owner and mode of it and of its folders",
    errno.EROFS: "the file system is read-only; choose another destination",
    errno.ENOENT: "it does not exist, or was removed while the job ran",
    errno.ENOTDIR: "a part of this path is a file, not a folder",
    errno.EMFILE: "too many open files; raise `ulimit -n`",
}


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = _REMEDIES.get(error.errno or 0) or error.strerror or str(error)
        raise StorageError(f"cannot {action} {path}: {cause}") from error
