"""The interface that every store implements. Locations are absolute paths or URLs."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import NamedTuple, Self

from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import KIB, MIB

Buffer = bytes | bytearray | memoryview

ONE_REQUEST_BYTES = 16 * MIB
PART_BYTES = 8 * MIB
MOST_PARTS = 10_000


def part_bytes_for(size: int) -> int:
    """The size of all but the last part of an upload. Some stores allow no parts that differ."""
    return max(PART_BYTES, -(-size // (MOST_PARTS * MIB)) * MIB)


class Blocks:
    """Bytes on their way to a store. Few are copied, and none keeps a larger buffer alive."""

    def __init__(self) -> None:
        self.size = 0
        self.closed: deque[Buffer] = deque()
        self._small = bytearray()

    def add(self, view: memoryview) -> None:
        self.size += len(view)
        is_own = isinstance(view.obj, bytes) and len(view.obj) == len(view)
        if len(view) < (4 * KIB if is_own else 128 * KIB):
            self._small += view
            if len(self._small) >= MIB:
                self.close()
        else:
            self.close()
            self.closed += (view[at : at + PART_BYTES] for at in range(0, len(view), PART_BYTES))

    def close(self) -> deque[Buffer]:
        if self._small:
            self.closed.append(self._small)
            self._small = bytearray()
        return self.closed


class Upload(NamedTuple):
    """An object that is being uploaded in parts."""

    location: str
    id: str
    mark: str
    """Kept in the object's metadata, to tell which upload made it."""


class UploadLostError(StorageError):
    """The store no longer knows an upload, or one of its parts."""


@dataclass(frozen=True)
class FileInfo:
    """A file as it was when listed. Reading through it fails if the file has changed since."""

    location: str
    size: int
    version: str
    modified: float = field(default=0.0, compare=False, repr=False)
    """When it was last written, in seconds by the store's own clock."""


class ByteRange(NamedTuple):
    file: FileInfo
    offset: int
    length: int


class Listing(NamedTuple):
    """The direct children of a folder, sorted. All are empty if there is no such folder."""

    files: list[FileInfo]
    folders: list[str]
    broken: Sequence[str] = ()
    """Links that lead nowhere, or in a circle. Only local folders have them."""


@dataclass(frozen=True)
class Traits:
    """What a planner needs to know of a store."""

    writes_at_offsets: bool
    """Whether several tasks can write one file, through `write_at`."""
    window_bytes: int
    """A good total for one `read_ranges` call."""
    windows_ahead: int
    """How many such calls to keep in flight."""
    gap_bytes: int
    """Reading this many unwanted bytes costs less than another request."""
    writer_bytes: int
    """The most that an open writer of an ordinary-sized file holds in memory."""
    shares_uploads: bool = False
    """Whether several tasks can upload the parts of one object."""


class Writer(ABC):
    """Writes one run of bytes in order. Leaving `async with` finishes it, or aborts on error."""

    @abstractmethod
    async def write(self, *buffers: Buffer) -> None:
        """Append flat byte buffers. They may be kept, so the caller must not change them."""

    @abstractmethod
    async def finish(self) -> None:
        """Make what was written durable."""

    async def finish_unsynced(self) -> None:
        """Finish, for a caller who will sync the whole disk."""
        await self.finish()

    def bypass_cache(self) -> None:  # noqa: B027 - most stores have none
        """A hint that nobody will read these bytes soon."""

    @abstractmethod
    async def abort(self) -> None:
        """Release everything, unfinished uploads included. Harmless after `finish`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                await self.finish()
        finally:
            await self.abort()


class Store(ABC):
    """Every failure is a `StorageError` that names the location."""

    traits: Traits

    @abstractmethod
    async def stat(self, location: str) -> FileInfo | None:
        """Describe a file, or return None for a folder or for nothing."""

    @abstractmethod
    async def list_folder(self, location: str) -> Listing: ...

    @abstractmethod
    async def walk(self, location: str) -> list[FileInfo]:
        """List the files at any depth below a folder, sorted."""

    @abstractmethod
    async def read_ranges(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        """Return exactly the bytes of each range, or fail."""

    @abstractmethod
    def create(self, location: str, size: int | None) -> Writer:
        """Start or replace a file, and its parents. `size` is its length, or a bound above it."""

    def write_at(self, location: str, offset: int) -> Writer:
        """Write a part of a file that `reserve` has made, and leave the rest as it is."""
        raise NotImplementedError

    @abstractmethod
    async def delete(self, locations: Sequence[str]) -> None:
        """Remove files. A missing one is no error."""


def changed(location: str) -> StorageError:
    return StorageError(
        f"{location} changed while the job ran; run it again once nothing writes there"
    )


def cut_short(location: str, end: int) -> StorageError:
    return StorageError(f"{location} ends before byte {end:,}: it was cut short; copy it again")
