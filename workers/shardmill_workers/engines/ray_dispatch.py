"""Hands attempts to Ray, which places them, and follows each to its end. Runs in the driver."""

import asyncio
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardmill_workers import __version__
from shardmill_workers.engines.base import TaskCrashedError, WorkerLostError
from shardmill_workers.engines.ray_lease import Grantor, Totals
from shardmill_workers.engines.ray_task import RayOrder
from shardmill_workers.engines.worker_handle import NeverStartedError
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage import locations

_POLL_SECONDS = 0.1
_POLLS_PER_CENSUS = 10
_RENEWALS_PER_SECOND = 1000  # from all workers together; the grantor is one process
_SURVEY_SECONDS = 20.0
_KILL_SECONDS = 0.5
_LONGEST_WITHOUT_CPUS_SECONDS = 600.0


def _entry_point(version: str) -> Callable[..., Any]:
    # Nested, so that Ray sends its code: it must run where shardmill differs or is missing.
    def shardmill_task(order: bytes | None, references: Sequence[Any]) -> Any:
        import pickle
        import socket

        try:
            import shardmill_workers

            found = f"shardmill {shardmill_workers.__version__}"
        except ImportError:
            found = "no shardmill"
        if found != f"shardmill {version}":
            return (
                f"Ray node {socket.gethostname()} has {found}, but this is shardmill {version}; "
                "install the same version on every node, in the environment that runs Ray"
            )
        from shardmill_workers.engines.ray_task import RayAttempt

        return order and RayAttempt(pickle.loads(order), *references).run()

    return shardmill_task


def _visible_here(landmarks: Sequence[str]) -> list[str]:
    """What exists of each landmark: a destination or a pattern is not there to be seen."""
    by_folder: dict[str, str] = {}
    for landmark in landmarks:
        while not (locations.is_url(landmark) or os.path.exists(landmark)):
            landmark = os.path.dirname(landmark)
        # One file speaks for its folder, which may hold thousands of a corpus's.
        is_file = os.path.isfile(landmark)
        by_folder.setdefault(f"{os.path.dirname(landmark)}/*" if is_file else landmark, landmark)
    return list(by_folder.values())


async def _nodes() -> list[dict[str, Any]]:
    """Dead ones too."""
    return list(await asyncio.to_thread(ray.nodes))


def _usable_cpus(node: dict[str, Any]) -> float:
    return node["Resources"].get("CPU", 0) if node["Alive"] else 0


@dataclass
class _Flight:
    """An attempt that Ray has been given."""

    stop: asyncio.Future[Exception | None]
    node: str | None = None
    forwarded: Totals = field(default_factory=lambda: (0, Counter()))


class Dispatcher:
    def __init__(
        self, group: asyncio.TaskGroup, send: Callable[..., None], home: str | None
    ) -> None:
        self._group = group
        self._send = send
        self._home = home
        task = ray.remote(num_cpus=1, max_retries=0, scheduling_strategy="SPREAD")
        self._task: Any = task(_entry_point(__version__))
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        grantor: Any = ray.remote(Grantor)
        self._grantor = grantor.options(num_cpus=0, scheduling_strategy=here).remote()
        self._phases: dict[str, Any] = {}
        self._flights: dict[int, _Flight] = {}
        self._dead: set[str] = set()
        self._cpus = -1
        self._had_cpus_at = time.monotonic()

    async def survey(self) -> None:
        """Check every node's version. Each task does so again, for the nodes that come later."""
        probes = [
            self._task.options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            ).remote(None, ())
            for node in await _nodes()
            if _usable_cpus(node)
        ]
        deadline = time.monotonic() + _SURVEY_SECONDS
        for probe in probes:
            with suppress(RayError):
                if complaint := ray.get(probe, timeout=max(deadline - time.monotonic(), 0)):
                    raise ShardmillError(complaint)
        await self._grantor.take_news.remote()

    async def follow(self) -> NoReturn:
        """Report the cluster's size and the attempts' progress. Ends if the grantor dies."""
        while True:
            nodes = await _nodes()
            await self._take_news()
            self._give_up_nodes({node["NodeID"] for node in nodes if not node["Alive"]})
            self._count_cpus(int(sum(map(_usable_cpus, nodes))))
            for _ in range(_POLLS_PER_CENSUS):
                await asyncio.sleep(_POLL_SECONDS)
                if self._flights:
                    await self._take_news()

    async def _take_news(self) -> None:
        for attempt, (node, totals) in (await self._grantor.take_news.remote()).items():
            if flight := self._flights.get(attempt):
                flight.node = node
                self._forward(attempt, totals)

    def _give_up_nodes(self, dead: set[str]) -> None:
        """Ray waits for minutes on a task whose node went silent without closing its sockets."""
        lost, self._dead = dead - self._dead, dead
        for attempt, flight in self._flights.items():
            if flight.node in dead:
                self.cancel(attempt, WorkerLostError("its Ray node was lost"))
            elif lost and flight.node is None:  # it may have been on its way there
                self.cancel(attempt, NeverStartedError("a Ray node was lost"))

    def _count_cpus(self, cpus: int) -> None:
        if cpus != self._cpus:
            self._cpus = cpus
            self._send("cpus", cpus)
        if cpus or not self._flights:
            self._had_cpus_at = time.monotonic()
        elif time.monotonic() - self._had_cpus_at > _LONGEST_WITHOUT_CPUS_SECONDS:
            error = ShardmillError("the Ray cluster has had no CPUs for 10 minutes; add a node")
            for attempt in self._flights:
                self.cancel(attempt, error)

    def _forward(self, attempt: int, totals: Totals) -> None:
        flight = self._flights[attempt]
        (units, counted), (units_before, counted_before) = totals, flight.forwarded
        if totals != flight.forwarded and not flight.stop.done():
            flight.forwarded = totals
            counters = {name: count - counted_before[name] for name, count in counted.items()}
            self._send("progress", attempt, units - units_before, counters)

    def share(self, key: str, pickled: bytes, landmarks: Sequence[str]) -> None:
        self._phases[key] = ray.put((pickled, _visible_here(landmarks)))

    def forget(self, key: str) -> None:
        self._phases.pop(key, None)

    def run(self, attempt: int, key: str, payload: bytes, roots: tuple[str, ...] | None) -> None:
        renewal = max(_POLL_SECONDS, len(self._flights) / _RENEWALS_PER_SECOND)
        order = RayOrder(attempt, key, frozenset(self._phases), payload, roots, renewal, self._home)
        # Inside a list, the phase's data is fetched only by a worker that lacks it.
        reference = self._task.remote(pickle.dumps(order), [self._grantor, self._phases[key]])
        self._flights[attempt] = _Flight(asyncio.get_running_loop().create_future())
        self._group.create_task(self._see_out(attempt, reference))

    def cancel(self, attempt: int, reason: Exception | None = None) -> None:
        if (flight := self._flights.get(attempt)) and not flight.stop.done():
            flight.stop.set_result(reason)

    async def _see_out(self, attempt: int, reference: Any) -> None:
        answer, stop = asyncio.wrap_future(reference.future()), self._flights[attempt].stop
        await asyncio.wait([answer, stop], return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            outcome = await self._outcome(attempt, answer)
        else:
            # The attempt has the rest of its lease to clean up in.
            await asyncio.wait([answer], timeout=await self._grantor.revoke.remote(attempt))
            if not answer.done():
                ray.cancel(reference, force=True)
                await asyncio.wait([answer], timeout=_KILL_SECONDS)
            answer.add_done_callback(lambda _: answer.exception())
            outcome = pickle.dumps(stop.result())
        del self._flights[attempt]
        self._send("done", attempt, outcome)

    async def _outcome(self, attempt: int, answer: asyncio.Future[Any]) -> bytes:
        try:
            returned = answer.result()
        except RayTaskError as error:
            return pickle.dumps(TaskCrashedError(error.traceback_str))
        except RayError as error:
            await asyncio.sleep(await self._grantor.revoke.remote(attempt))
            return pickle.dumps(WorkerLostError(f"Ray reports {type(error).__name__}"))
        if isinstance(returned, str):
            return pickle.dumps(ShardmillError(returned))
        outcome: bytes = returned[0]
        self._forward(attempt, returned[1])
        return outcome
