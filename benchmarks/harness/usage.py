"""The memory and CPU time of whole process trees."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.02


def _trees(roots: Iterable[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in roots:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            found.update([root, *root.children(recursive=True)])
    return found


def cpu_seconds(roots: Iterable[int]) -> float:
    """What these processes and their descendants have used so far."""
    total = 0.0
    for process in _trees(roots):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class PeakMemory:
    """Samples, while entered, the bytes that processes and their descendants hold together.

    `rss` counts a shared page once for each process that maps it; `pss` shares it out.
    Beside a run that `is_timed`, sampling takes at most a twentieth of a core.
    """

    def __init__(self, roots: Sequence[int], *, is_timed: bool = False) -> None:
        self.rss = self.pss = 0
        self._roots, self._rest = roots, 20 if is_timed else 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            rss, pss, started = 0, 0, time.thread_time()
            for process in _trees(self._roots):
                with suppress(psutil.Error):
                    memory = process.memory_full_info()
                    rss, pss = rss + memory.rss, pss + memory.pss
            self.rss, self.pss = max(self.rss, rss), max(self.pss, pss)
            if self._stop.wait(max(_SAMPLE_SECONDS, self._rest * (time.thread_time() - started))):
                return
