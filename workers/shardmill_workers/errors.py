"""Expected failures. Users see their messages as they are, never a traceback."""

from collections.abc import Iterable
from typing import Any


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


class ShardmillError(Exception):
    """A job cannot go on. The message names the file, rank or line, and the remedy."""


class UsageError(ShardmillError):
    """The request is wrong whatever the files hold. `field` is the option at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class StorageError(ShardmillError):
    """A location cannot be read or written."""


class PassingStorageError(StorageError):
    """A store did not answer properly. The task that met this is worth running again."""


class DamagedFileError(ShardmillError):
    """A file is not what its name or its own structure says."""


class NotReadyError(DamagedFileError):
    """A checkpoint lacks files, or has some that are cut short, as while it is being saved."""


class VerificationError(ShardmillError):
    """`verify` found damage or differences. The job fails, and has its `result` all the same."""

    result: dict[str, Any]


class UnsupportedError(ShardmillError):
    """The input is sound, but of a kind that cannot be handled correctly."""
