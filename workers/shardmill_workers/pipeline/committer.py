"""The steps of a commit that differ between a file system and a blob store."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline.documents import Document
from shardmill_workers.pipeline.lease import Lease
from shardmill_workers.pipeline.plan import Destination, Staging
from shardmill_workers.pipeline.written import Written
from shardmill_workers.storage import FileInfo

RECORD = "record.json"
"""Present from the moment that a commit begins. It holds the job's result."""


class Committer(ABC):
    """A `stage` is the folder, in the work area, of one plan's unfinished output."""

    in_the_way: Sequence[str] = ()
    """What `survey` found that the commit will remove or replace."""
    is_area_new = False
    """Whether `area_files` found for certain that the area holds only the lease."""

    def __init__(self, destination: Destination, lease: Lease, warn: Callable[[str], None]) -> None:
        self.destination, self.lease, self.warn = destination, lease, warn
        self.folder, self.area = lease.folder, lease.area

    async def make_area(self) -> None:  # noqa: B027 - a blob store has no folders
        pass

    @abstractmethod
    async def area_files(self) -> list[FileInfo]:
        """Of its own work area, and of those of jobs in, inside or around this job's folder."""

    @abstractmethod
    async def seize(self, state: Document | None) -> Document | None:
        """Take an earlier owner's means to commit away, and return its record if it had begun."""

    async def may_resume(self, state: Document) -> bool:
        """Whether the destination is still as the job of this state left it."""
        return True

    @abstractmethod
    async def survey(self, resumed: Document | None) -> Document:
        """Refuse a destination that is in use, and return what the state must keep about it."""

    @abstractmethod
    async def open_stage(self, stage: str) -> Staging: ...

    @abstractmethod
    async def announce(self, stage: str, names: Sequence[str]) -> None:
        """Refuse names that are in use, and note them for whoever must clean up."""

    async def take_over_syncing(self) -> Callable[[], Awaitable[None]] | None:
        """Where it beats a sync for each file, return a call that syncs all that tasks wrote."""
        return None

    @abstractmethod
    async def sizes(self, stage: str) -> dict[str, int]:
        """Of the files that tasks may have written, keyed as `Written` is."""

    @abstractmethod
    async def commit(self, stage: str, written: Written, record: Document) -> None:
        """Verify the lease and what was written, and move the output into place."""

    @abstractmethod
    async def finish_commit(self, stage: str, record: Document) -> bool:
        """Complete an interrupted commit. False if its files are gone."""

    @abstractmethod
    async def withdraw(self, state: Document) -> None:
        """Undo all that was done short of a complete commit; complete one that cannot be undone."""

    async def abort_uploads(self) -> None:  # noqa: B027 - most stores have none
        """End the uploads that dead workers and lost answers have left open."""

    async def leave(self) -> None:  # noqa: B027
        """Remove the folders that this job made, where they are empty."""

    def in_use(self, name: str) -> ShardmillError:
        if self.destination.owns is None:
            return ShardmillError(
                f"{self.folder} is not empty; pass --overwrite to replace the output in it"
            )
        return ShardmillError(
            f"{self.folder}/{name} already exists; pass --overwrite to replace it"
        )

    def require_written(self, written: Written, sizes: Mapping[str, int]) -> None:
        for name, end in written.items():
            if sizes.get(name, -1) < end:
                raise StorageError(
                    f"cannot commit {self.folder}: {name} was removed or cut short "
                    "while the job ran; run it again"
                )


def marker_rank(name: str, markers: tuple[str, ...]) -> int:
    """0 for an ordinary file; markers appear in the order of their patterns."""
    return next((rank for rank, p in enumerate(markers, 1) if fnmatchcase(name, p)), 0)
