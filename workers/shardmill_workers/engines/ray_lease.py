"""Leases, which keep an attempt that was given up for lost from writing on.

A node that is cut off or frozen may come back after its tasks have run elsewhere. So an attempt
runs only while it holds a short lease, and the driver lets that lease run out before it reports
the attempt as lost. Renewals also carry progress one way and cancellation the other.

The destination's lease cannot do this: all attempts of a job share it, up to the commit.
"""

import selectors
import threading
import time
from collections import Counter

SHORTEST_LEASE_SECONDS = 1.0

Totals = tuple[int, Counter[str]]
"""The units and counters that an attempt has reported so far."""


class Grantor:
    """Runs as a Ray actor beside the driver, and dies with it."""

    def __init__(self) -> None:
        self._expiries: dict[int, float] = {}
        self._revoked: set[int] = set()
        self._news: dict[int, tuple[str, Totals]] = {}

    def renew(self, attempt: int, seconds: float, node: str, totals: Totals) -> bool:
        if attempt in self._revoked:
            return False
        expiry = time.monotonic() + seconds
        self._expiries[attempt] = max(expiry, self._expiries.get(attempt, expiry))
        self._news[attempt] = (node, totals)
        return True

    def revoke(self, attempt: int) -> float:
        """Refuse all further renewals, and return the seconds for which the lease still runs."""
        self._revoked.add(attempt)
        now = time.monotonic()
        return max(self._expiries.pop(attempt, now) - now, 0.0)

    def take_news(self) -> dict[int, tuple[str, Totals]]:
        """The node and the progress of each attempt that was heard from since the last call."""
        now = time.monotonic()
        self._expiries = {key: expiry for key, expiry in self._expiries.items() if expiry > now}
        news, self._news = self._news, {}
        return news


class LeasedSelector(selectors.DefaultSelector):
    """Holds an event loop still, and with it all reads and writes, while its lease has run out."""

    def __init__(self) -> None:
        super().__init__()
        self._expiry = 0.0
        self._extended = threading.Condition()

    def seconds_left(self) -> float:
        return max(self._expiry - time.monotonic(), 0.0)

    def run_until(self, expiry: float) -> None:
        with self._extended:
            self._expiry = expiry
            self._extended.notify()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(timeout)
        with self._extended:
            self._extended.wait_for(self.seconds_left)
        return events
