"""The interface between the runner and whatever executes its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

OnProgress = Callable[[int, Mapping[str, int]], None]


class WorkerLostError(Exception):
    """The worker died under a task, which may run again."""


class TaskCrashedError(Exception):
    """A task raised an unexpected exception. The message is its traceback."""


class SharedData(NamedTuple):
    """A phase's pickled function and shared data, which workers keep by `key`."""

    key: str
    pickled: bytes


class Call(NamedTuple):
    job_id: str
    priority: int
    roots: tuple[str, ...] | None
    shared: SharedData
    payload: bytes
    landmarks: tuple[str, ...] = ()
    """Locations that the task's machine must see as this one does."""


class Report(NamedTuple):
    result: Any
    traffic: Mapping[str, int]


class Engine(ABC):
    workers: int
    spans_machines: bool = False

    @abstractmethod
    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        """Run a task when a worker is free. Once cancelled, it returns with the task stopped."""

    @abstractmethod
    def forget(self, shared: SharedData) -> None:
        """Release a phase's data."""

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *error: object) -> None: ...
