"""What all stores across a network have in common."""

import os

from shardmill_workers.errors import PassingStorageError, StorageError

TIMEOUT_VARIABLE = "SHARDMILL_STORAGE_TIMEOUT"


class MissingObjectError(StorageError):
    pass


class UnreachableError(PassingStorageError):
    """No connection could be made."""


def timeout_seconds() -> float:
    """How long a request may go without an answer. Retries go on for twice as long."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    try:
        if 0 < (seconds := float(text)) <= 86_400:
            return seconds
    except ValueError:
        pass
    raise StorageError(f"{TIMEOUT_VARIABLE} must be seconds, above 0 up to 86400: {text!r}")
