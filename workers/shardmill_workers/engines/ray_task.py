"""One attempt at a task, in a Ray worker. The task's event loop runs in a thread of its own."""

import asyncio
import os
import pickle
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from shardmill_workers import storage
from shardmill_workers.engines.execution import execute, release_memory, tune_process
from shardmill_workers.engines.ray_lease import SHORTEST_LEASE_SECONDS, LeasedSelector, Totals
from shardmill_workers.errors import ShardmillError
from shardmill_workers.retrying import retried
from shardmill_workers.storage import locations

# Ending the process also stops the requests that a store's client is still retrying.
_LONGEST_SILENCE_SECONDS = 15.0
_SHARING_PATIENCE_SECONDS = 3.0

_phases: dict[str, Any] = {}


@dataclass(frozen=True)
class RayOrder:
    attempt: int
    key: str
    live_keys: frozenset[str]
    """The phases that are still running; the data of all others is dropped."""
    payload: bytes
    roots: tuple[str, ...] | None
    renewal_seconds: float
    home: str | None
    """The user's own, on a local cluster, which starts under another."""


@cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, LeasedSelector]:
    tune_process()
    lease = LeasedSelector()
    loop = asyncio.SelectorEventLoop(lease)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop, lease


def _give_up() -> NoReturn:
    os._exit(1)


def _exists_here(path: str) -> bool:
    if not os.path.exists(path) and (parent := os.path.dirname(path)) != path:
        # Listing a folder makes an NFS client forget that a name in it was missing.
        with suppress(OSError):
            if _exists_here(parent):
                os.listdir(parent)
    return os.path.exists(path)


async def _require_visible(landmark: str) -> None:
    is_url = locations.is_url(landmark)
    if not (await storage.stat(landmark) if is_url else _exists_here(landmark)):
        remedy = (
            "give every node the same endpoint and account"
            if is_url
            else "a local path must be on a file system that all nodes mount at the same "
            "place; otherwise use s3://, az:// or gs://"
        )
        raise ShardmillError(f"Ray node {socket.gethostname()} cannot see {landmark}: {remedy}")


class RayAttempt:
    def __init__(self, order: RayOrder, grantor: Any, phase_reference: Any) -> None:
        self._order = order
        self._grantor = grantor
        self._phase_reference = phase_reference
        self._loop, self._lease = _event_loop()
        self._totals: Totals = (0, Counter())
        self._totals_lock = threading.Lock()  # tasks may report progress from threads
        self._node = ray.get_runtime_context().get_node_id()
        self._round_trip = 0.0
        self._finished = threading.Event()

    def run(self) -> tuple[bytes, Totals] | None:
        """Return the pickled outcome and the progress made, or None if the lease was revoked."""
        if not self._renew():
            return None
        if self._order.home is not None:
            os.environ["HOME"] = self._order.home
        self._loop.call_soon_threadsafe(self._start)
        while not self._finished.wait(self._order.renewal_seconds):
            if not self._renew():
                self._loop.call_soon_threadsafe(lambda: self._task.cancel())
                if not self._finished.wait(self._lease.seconds_left()):
                    _give_up()
                return None
        return pickle.dumps(self._task.result()), self._totals

    def _renew(self) -> bool:
        # Counted from before the request, so that it ends here no later than at the grantor.
        asked = time.monotonic()
        seconds = max(SHORTEST_LEASE_SECONDS, 4 * (self._order.renewal_seconds + self._round_trip))
        try:
            answer = self._grantor.renew.remote(
                self._order.attempt, seconds, self._node, self._totals
            )
            granted: bool = ray.get(answer, timeout=_LONGEST_SILENCE_SECONDS)
        except RayError:
            _give_up()
        self._round_trip = time.monotonic() - asked
        if granted:
            self._lease.run_until(asked + seconds)
        return granted

    def _start(self) -> None:
        self._task = self._loop.create_task(self._execute())
        self._task.add_done_callback(lambda _: self._finished.set())

    async def _execute(self) -> object:
        order = self._order
        for key in _phases.keys() - order.live_keys:
            del _phases[key]
            release_memory()
        if order.key not in _phases:
            pickled, landmarks = await self._phase_reference
            try:
                for landmark in landmarks:
                    look = partial(_require_visible, landmark)
                    await retried(look, _SHARING_PATIENCE_SECONDS, ShardmillError, 0.5)
            except ShardmillError as error:
                return error
            _phases[order.key] = pickle.loads(pickled)
        return await execute(_phases[order.key], order.payload, order.roots, self._advance)

    def _advance(self, units: int, counters: Mapping[str, int]) -> None:
        with self._totals_lock:
            done, counted = self._totals[0], self._totals[1].copy()
            counted.update(counters)
            self._totals = (done + units, counted)
