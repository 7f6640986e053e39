"""The loader's errors are also the built-in ones that Python code expects."""

import operator
from typing import Any

from shardmill_workers.errors import ShardmillError, UsageError


class SettingsError(UsageError, ValueError):
    """An argument is wrong, or does not go with the data or with a saved state."""


class WorkerError(ShardmillError, RuntimeError):
    """A background worker has died, or does not answer."""


def whole_number(name: str, value: Any, least: int, most: int = (1 << 62) - 1) -> int:
    """Takes numpy's and torch's integers too, and returns one that JSON can hold."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise SettingsError(f"{name} must be a whole number from {least:,} on, not {value!r}", name)
    if number > most:
        raise SettingsError(f"{name} must be at most {most:,}, not {number:,}", name)
    return number
