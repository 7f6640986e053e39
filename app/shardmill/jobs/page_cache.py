"""Brings an evicted database back into the page cache in one sweep.

While a disk flushes a job's output, each read from it can wait a second, however small. Left to
come back page by page, the database would keep some calls waiting through every such flush.
"""

import os
import resource
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STEP_BYTES = 512 << 10  # the kernel takes only about this much of a hint
_MOST_BYTES = 1 << 30
_REST_SECONDS = 20  # where memory is short, the pages will not stay


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


class PageCache:
    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._rests_until = 0.0

    @contextmanager
    def refilling(self) -> Iterator[None]:
        """Start a sweep if the block had to read from the disk."""
        before = _blocks_read()
        yield
        if _blocks_read() > before and time.monotonic() > self._rests_until:
            self._rests_until = time.monotonic() + _REST_SECONDS
            threading.Thread(target=self._sweep, daemon=True).start()

    def _sweep(self) -> None:
        with suppress(OSError, ValueError):  # only a hint, and the file may have been closed
            size = os.fstat(self._file.fileno()).st_size
            for start in reversed(range(max(size - _MOST_BYTES, 0), size, _STEP_BYTES)):
                os.posix_fadvise(self._file.fileno(), start, _STEP_BYTES, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        """Only after SQLite's connections: closing any descriptor drops a process's locks."""
        self._file.close()
