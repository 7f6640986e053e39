"""What a job kind gives the shared path: a plan, with its phases of tasks and its destination."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from shardmill_workers import __version__
from shardmill_workers.storage import FileInfo, locations

Shared = TypeVar("Shared")
Payload = TypeVar("Payload")
Result = TypeVar("Result")

Advance = Callable[..., None]
"""`advance(units, **counters)` reports work done; counters such as `documents=3` add up too."""


class Task(NamedTuple, Generic[Payload]):
    id: str
    """The same in every run of one plan, and unique in its phase."""
    size: int
    """The units of work that it will report. The largest task starts first."""
    payload: Payload


class Phase(NamedTuple, Generic[Shared, Payload, Result]):
    """Independent, idempotent tasks. Workers call `await work(shared, payload, advance)`."""

    name: str
    """Unique in its job."""
    unit: str
    work: Callable[[Shared, Payload, Advance], Awaitable[Result]]
    """A module-level function. Its result is small, and made of JSON's own types."""
    shared: Shared
    """Sent to each worker once, not with each task."""
    tasks: Sequence[Task[Payload]]
    resumable: bool = True
    """False if finished tasks must run again after a crash; results may then be any picklable."""


class Pointer(NamedTuple):
    """A small file outside an output that gets this text once the output is whole."""

    location: str
    text: str
    expected: str | None = None
    """If given, the file is left alone unless it still says this; "" stands for no file."""


@dataclass(frozen=True)
class Destination:
    """Where a job's output appears, whole or not at all. Patterns are `fnmatch` ones.

    Names are relative to `folder`. Only `replaces` and what the job writes are ever removed.
    """

    folder: str
    overwrite: bool
    markers: tuple[str, ...]
    """The files without which readers see no output. They appear last."""
    owns: tuple[str, ...] | None = None
    """The entries that no other job may write meanwhile. None: all, and without `overwrite` the
    folder must be empty."""
    pointers: tuple[Pointer, ...] = ()
    expected_bytes: int = 0
    """The space that the output and scratch files need at least."""
    writes: tuple[str, ...] = ()
    """The output's files. Those that the plan cannot know go to `Run.announce`."""
    replaces: tuple[str, ...] = ()
    """The files of an earlier output of this kind, by its record."""


class Staging(NamedTuple):
    """Where tasks write until the commit. Plain data, to be put in a phase's `shared`."""

    files: str
    marker_files: str
    markers: tuple[str, ...]
    scratch_folder: str

    def path(self, name: str) -> str:
        """Where to write the output file `name`, which is relative to the destination."""
        if not locations.is_safe_relative(name):
            raise ValueError(f"{name!r} would leave the destination")
        is_marker = any(fnmatchcase(name, pattern) for pattern in self.markers)
        return locations.join(self.marker_files if is_marker else self.files, name)

    def scratch(self, name: str) -> str:
        """A place on the destination's store that every worker sees, removed when the job ends."""
        return locations.join(self.scratch_folder, name)


class Run(Protocol):
    """What the shared path lends a plan while it executes."""

    @property
    def staging(self) -> Staging: ...

    @property
    def workers(self) -> int:
        """How many tasks run at once. Never let it shape the tasks of a resumable phase."""

    async def phase(self, phase: Phase[Shared, Payload, Result]) -> list[Result]:
        """Run all the tasks, and return their results in the order of `phase.tasks`."""

    async def save_progress(self) -> None:
        """Make sure that a job that resumes skips every task that has finished so far."""

    async def announce(self, names: Sequence[str]) -> None:
        """Add to the destination's `writes`, before any task writes these files."""

    def warn(self, message: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """Plain frozen data, made in a worker and sent to the process that runs the job."""

    destination: Destination | None = None
    fingerprint: str = ""
    """Finished tasks are skipped after a crash only if this is unchanged."""
    warnings: tuple[str, ...] = ()

    def forecast(self) -> dict[str, Any]:
        """What is known of the result before any task has run, for a dry run."""
        return {}

    @abstractmethod
    async def execute(self, run: Run) -> dict[str, Any]:
        """Run the phases and return the job's result as JSON; the commit follows.

        This shares the daemon's event loop, so it leaves heavy work and bulk I/O to tasks.
        """


@dataclass(frozen=True, kw_only=True)
class FinishedPlan(Plan):
    """A plan with no tasks, for a job whose answer the metadata gave."""

    result: dict[str, Any]

    def forecast(self) -> dict[str, Any]:
        return self.result

    async def execute(self, run: Run) -> dict[str, Any]:
        return self.result


def fingerprint(settings: object, sources: Iterable[FileInfo]) -> str:
    """Identify a plan by its settings (whose `repr` must be stable) and its sources' versions."""
    digest = hashlib.sha256(repr((__version__, settings)).encode())
    for file in sources:
        digest.update(repr(file).encode())
    return digest.hexdigest()
