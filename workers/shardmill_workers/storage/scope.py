"""What the running task may touch, and what it has moved."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from shardmill_workers.errors import StorageError
from shardmill_workers.storage import locations

T = TypeVar("T")

# A root that names a repository holds all its revisions.
_HUB_REVISION = re.compile(r"^(hf://(?:(?:model|dataset|space)s/)?+[^/@]+/[^/@]+)@.*", re.DOTALL)

WITHHELD = "!"
"""Among the roots, this before a resolved path takes that file out of them."""

_roots: ContextVar[Sequence[str] | None] = ContextVar("roots", default=None)
_traffic: ContextVar[Counter[str] | None] = ContextVar("traffic", default=None)
_spans_machines = ContextVar("spans_machines", default=False)


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


on_several_machines = partial(set_to, _spans_machines)


def spans_machines() -> bool:
    return _spans_machines.get()


@contextmanager
def storage_scope(roots: Sequence[str] | None) -> Iterator[Counter[str]]:
    """Confine storage calls to resolved `roots` (None: anywhere), and count their traffic."""
    traffic: Counter[str] = Counter()
    with set_to(_roots, roots), set_to(_traffic, traffic):
        yield traffic


def is_allowed(location: str) -> bool:
    roots = _roots.get()
    if roots is None:
        return True
    resolved = locations.resolve(location)
    if WITHHELD + resolved in roots:
        return False
    names = {resolved, _HUB_REVISION.sub(r"\1", resolved)}
    return any(locations.is_within(name, root) for name in names for root in roots)


def require_allowed(location: str) -> None:
    """Code that opens a user's path without `storage` must call this first."""
    if not is_allowed(location):
        if WITHHELD + locations.resolve(location) in (_roots.get() or ()):
            raise StorageError(f"{location} is, or links to, the daemon's own tokens or key")
        raise StorageError(
            f"{location} is, or links to, a place outside the daemon's roots; "
            "move it there, or start the daemon with another --root"
        )


def count_traffic(*, requests: int = 1, bytes_read: int = 0, bytes_written: int = 0) -> None:
    if (traffic := _traffic.get()) is not None:
        traffic["requests"] += requests
        traffic["bytes_read"] += bytes_read
        traffic["bytes_written"] += bytes_written


def note_doubtful_upload() -> None:
    """An upload may have been begun twice, which leaves the first one open."""
    if (traffic := _traffic.get()) is not None:
        traffic["doubtful_uploads"] += 1


def has_doubtful_uploads() -> bool:
    traffic = _traffic.get()
    return traffic is not None and traffic["doubtful_uploads"] > 0
