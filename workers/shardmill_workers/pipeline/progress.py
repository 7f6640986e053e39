"""A job's progress, with a rate over the last few seconds."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

_RATE_WINDOW_SECONDS = 5.0
_STALLED_SECONDS = 10.0
_SAMPLE_SECONDS = 0.1


class Progress:
    """Updated by the runner; whoever shows it polls `snapshot`."""

    def __init__(self) -> None:
        self.begin("queued", "tasks", 0)

    def begin(self, phase: str, unit: str, total: int, done: int = 0) -> None:
        self.phase, self.unit, self.total, self.done = phase, unit, total, done
        self.counters: Counter[str] = Counter()
        self._moved_at = time.monotonic()
        self._samples = deque([(self._moved_at, done)])

    def advance(self, units: int, counters: Mapping[str, int]) -> None:
        self.done += units
        self.counters.update(counters)
        now = time.monotonic()
        if now - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append((now, self.done))
        while len(self._samples) > 1 and now - self._samples[1][0] > _RATE_WINDOW_SECONDS:
            self._samples.popleft()
        if units:
            self._moved_at = now

    def snapshot(self) -> dict[str, Any]:
        since, done_then = self._samples[0]
        now = time.monotonic()
        is_moving = now > since and now - self._moved_at < _STALLED_SECONDS
        rate = max(self.done - done_then, 0) / (now - since) if is_moving else 0.0
        done = min(self.done, self.total)
        return {
            "phase": self.phase,
            "done": done,
            "total": self.total,
            "unit": self.unit,
            "rate": rate,
            "eta_seconds": (self.total - done) / rate if rate else None,
            "counters": dict(self.counters),
        }
