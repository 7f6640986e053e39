"""Repositories of the Hugging Face hub as a store: `hf://[datasets/]owner/name[@revision]/path`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.base import (
    ByteRange,
    FileInfo,
    Listing,
    Store,
    Traits,
    changed,
    cut_short,
)
from shardmill_workers.storage.hub_client import MOST_REQUESTS, HubClient, Place, RefusedError
from shardmill_workers.storage.network import MissingObjectError
from shardmill_workers.storage.scope import count_traffic


class HubStore(Store):
    traits = Traits(
        writes_at_offsets=False,
        window_bytes=8 * MIB,
        windows_ahead=3,
        gap_bytes=2 * MIB,
        writer_bytes=0,
    )

    def __init__(self) -> None:
        self._client = HubClient()
        self._addresses: dict[FileInfo, str] = {}
        """Where each file's bytes came from last. Asking the hub again would count as a request
        against its rate limit, and double the wait."""

    async def stat(self, location: str) -> FileInfo | None:
        with suppress(MissingObjectError):
            return (await self._locate(location))[0]
        return None

    async def _locate(self, location: str) -> tuple[FileInfo, str]:
        """The file as it is now, and an address that will never give another."""
        place = Place.of(location)
        if place is None or not place.path:
            raise MissingObjectError(f"{location} is no file")

        def describe() -> tuple[FileInfo, str]:
            found = self._client.head(place.file_address())
            size = int(found.get("x-linked-size") or found["content-length"])
            version = (found.get("x-linked-etag") or found["etag"]).removeprefix("W/").strip('"')
            pinned = place._replace(revision=found["x-repo-commit"])
            return FileInfo(location, size, version), pinned.file_address()

        return await self._client.ask(f"cannot read {location}", describe)

    async def list_folder(self, location: str) -> Listing:
        return await self._list(location, recursive=False)

    async def walk(self, location: str) -> list[FileInfo]:
        return (await self._list(location, recursive=True)).files

    async def _list(self, location: str, *, recursive: bool) -> Listing:
        listing = Listing([], [])
        if (place := Place.of(location)) is None:
            return listing
        try:
            entries = await self._client.tree(place, f"cannot list {location}", recursive=recursive)
        except MissingObjectError:
            return listing
        prefix = f"{place.path}/".lstrip("/")
        for entry in sorted(entries, key=lambda entry: entry["path"]):
            name = entry["path"].removeprefix(prefix)
            if not entry["path"].startswith(prefix) or not locations.is_safe_relative(name):
                continue
            if entry["type"] == "file":
                file = FileInfo(locations.join(location, name), entry["size"], entry["version"])
                listing.files.append(file)
            else:
                listing.folders.append(locations.join(location, name))
        return listing

    async def read_ranges(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        return await map_bounded(self._read, ranges, MOST_REQUESTS)

    async def _read(self, part: ByteRange) -> memoryview:
        file, failure = part.file, f"cannot read {part.file.location}"
        if part.length == 0:  # HTTP has no empty range
            return memoryview(b"")
        if part.offset + part.length > file.size:
            raise cut_short(file.location, part.offset + part.length)
        count_traffic(requests=0, bytes_read=part.length)
        if known := self._addresses.get(file):
            with suppress(RefusedError, MissingObjectError):  # a signed address expires
                return await self._client.ask(failure, lambda: self._fetch(part, known))
        now, pinned = await self._locate(file.location)
        # A mirror's ETags need not be the hashes that it lists.
        if (
            now != file
            and file not in (await self.list_folder(locations.parent(file.location))).files
        ):
            raise changed(file.location)
        return await self._client.ask(failure, lambda: self._fetch(part, pinned))

    def _fetch(self, part: ByteRange, address: str) -> memoryview:
        file, span = part.file, f"{part.offset}-{part.offset + part.length - 1}"
        with self._client.get(address, Range=f"bytes={span}") as answer:
            is_range = answer.headers.get("content-range") == f"bytes {span}/{file.size}"
            if not is_range and (answer.status_code != 200 or part.length != file.size):
                raise StorageError(
                    f"cannot read {file.location}: the hub, or the mirror in HF_ENDPOINT, does "
                    "not serve parts of it; fetch it with `hf download`, and give that folder"
                )
            # Not `read`: an answer keeps its body until the cycle collector has found it.
            data = b"".join(answer.iter_bytes())
        if len(data) != part.length:
            raise PassingStorageError(f"cannot read {file.location}: answers are cut short")
        self._addresses[file] = str(answer.url)
        return memoryview(data)

    def create(self, location: str, size: int | None) -> NoReturn:
        raise locations.read_only(location)

    async def delete(self, files: Sequence[str]) -> None:
        raise locations.read_only(files[0])
