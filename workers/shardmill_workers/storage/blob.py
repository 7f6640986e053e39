"""S3, Azure Blob Storage and Google Cloud Storage, through obstore."""

import asyncio
import atexit
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import obstore

from shardmill_workers.concurrency import map_bounded, read_ahead
from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.retrying import retried
from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage import locations
from shardmill_workers.storage.base import (
    Buffer,
    ByteRange,
    FileInfo,
    Listing,
    Store,
    Traits,
    Writer,
    changed,
    cut_short,
    part_bytes_for,
)
from shardmill_workers.storage.blob_clients import UPLOAD_PAUSE_SECONDS, Client, needs_obstore
from shardmill_workers.storage.blob_connection import Connection, Errand
from shardmill_workers.storage.blob_errors import (
    ConflictError,
    CopyPendingError,
    CopyTooLargeError,
    DeniedError,
)
from shardmill_workers.storage.blob_writer import HELD_BYTES, BlobWriter
from shardmill_workers.storage.guard import Confirm
from shardmill_workers.storage.network import MissingObjectError
from shardmill_workers.storage.request_slots import LEAST_REQUESTS, MOST_REQUESTS
from shardmill_workers.storage.scope import count_traffic, note_doubtful_upload

if TYPE_CHECKING:
    from shardmill_workers.storage.multipart import Multipart, Parts

# An obstore thread that is still handing over its last answer when Python ends aborts the process.
atexit.register(time.sleep, 0.02)

T = TypeVar("T")

ONE_COPY_BYTES = 256 * MIB
COPY_PART_BYTES = 128 * MIB
_IF_ABSENT = "create"


def _key(location: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", location):
        raise StorageError(f"cannot use {location!r}: a key cannot hold such characters")
    return locations.split_url(location)[2]


def _version(meta: Any) -> str:
    # Azure quotes an ETag in a header, but not in a listing.
    return str(meta["e_tag"] or "").strip('"')


class BlobStore(Store):
    traits = Traits(
        writes_at_offsets=False,
        window_bytes=8 * MIB,
        windows_ahead=3,
        gap_bytes=512 * KIB,
        writer_bytes=HELD_BYTES,
    )

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._connection = Connection(scheme, bucket)
        with suppress(StorageError):  # the first request will tell what the settings lack
            self.traits = replace(self.traits, shares_uploads=not needs_obstore(scheme))

    async def stat(self, location: str) -> FileInfo | None:
        if not (key := _key(location)):
            return None
        try:
            return self._describe(await self._ask("read", location, obstore.head_async, key))
        except MissingObjectError:
            return None
        except DeniedError:
            if await self._is_no_file(location):
                return None
            raise

    async def _is_no_file(self, location: str) -> bool:
        """Rights to `team/*` cover neither the key `team` nor the news that a key is missing."""
        with suppress(DeniedError):
            beside = await self.list_folder(locations.parent(location))
            return all(file.location != location for file in beside.files)
        with suppress(DeniedError):
            await self.list_folder(location)
            return True
        return False

    async def list_folder(self, location: str) -> Listing:
        key = _key(location)
        found = await self._ask("list", location, obstore.list_with_delimiter_async, key)
        folders = sorted(map(self._location, found["common_prefixes"]))
        return Listing(self._files(found["objects"], [location, *folders]), folders)

    async def walk(self, location: str) -> list[FileInfo]:
        def list_all(client: Client) -> Awaitable[Sequence[Any]]:
            return obstore.list(client, _key(location)).collect_async()

        found = await self._ask("list", location, list_all)
        parents = {locations.parent(self._location(meta["path"])) for meta in found}
        return self._files(found, {location, *parents})

    async def read_ranges(self, ranges: Sequence[ByteRange]) -> list[memoryview]:
        if len(ranges) == 1:
            return [await self._read(ranges[0])]
        return await map_bounded(self._read, ranges, MOST_REQUESTS)

    async def _read(self, part: ByteRange) -> memoryview:
        file, end = part.file, part.offset + part.length
        if part.length == 0:  # HTTP has no empty range
            return memoryview(b"")
        if end > file.size:  # the store would answer with less, and no error
            raise cut_short(file.location, end)

        async def get(client: Client) -> memoryview:
            options: Any = {"range": (part.offset, end)}
            if file.version:
                options["if_match"] = f'"{file.version}"'
            answer = await obstore.get_async(client, _key(file.location), options=options)
            if (answer.meta["size"], _version(answer.meta)) != (file.size, file.version):
                raise changed(file.location)  # some stores ignore If-Match
            data = memoryview(await answer.bytes_async())
            if len(data) != part.length:
                raise PassingStorageError(f"cannot read {file.location}: answers are cut short")
            return data

        count_traffic(requests=0, bytes_read=part.length)
        return await self._ask("read", file.location, get)

    def create(self, location: str, size: int | None) -> Writer:
        return BlobWriter(self, location, size)

    async def put(
        self, location: str, blocks: Collection[Buffer], confirm: Confirm | None = None
    ) -> bool:
        """With `confirm`, replace only an object that was there when that call last passed.

        So a request that arrives late cannot replace what the destination's next owner wrote.
        Returns whether the store lacks conditions, and so was written without one.
        """
        key, size = _key(location), sum(map(len, blocks))
        condition: object = _IF_ABSENT

        def send(client: Client, mode: object) -> Awaitable[object]:
            options: Any = {"mode": mode, "use_multipart": False}
            return obstore.put_async(client, key, iter(blocks), **options)

        write = partial(self._ask, "write", location, send, body_bytes=size)
        if confirm is None:
            await write(None)
            return False

        async def attempt() -> bool:
            nonlocal condition
            try:  # a refusal may come as a broken connection or a 501, which obstore would retry
                await write(tried := condition, once=True)
                return False
            except StorageError as error:
                condition = await self._as_it_is(location)
                await confirm()
                if tried == _IF_ABSENT != condition:
                    return await attempt()
                if isinstance(error, PassingStorageError | DeniedError):
                    raise
                is_conflict = isinstance(error, ConflictError)
            if tried != condition or (is_conflict and tried == _IF_ABSENT):
                raise PassingStorageError(f"cannot write {location}: another program writes it too")
            # Refused although it held. A store that calls that a conflict misreads the version.
            await write(None)
            return not is_conflict

        # A large body has a longer time-out, and must outlast one.
        return await retried(attempt, self._connection.timeout * (8 if size > MIB else 2))

    async def _as_it_is(self, location: str) -> object:
        """The condition that holds until an object is made, replaced or removed."""
        with suppress(MissingObjectError):
            found = await self._ask("read", location, obstore.head_async, _key(location))
            return {name: found[name] for name in ("e_tag", "version") if found[name]}
        return _IF_ABSENT

    async def put_in_parts(
        self, location: str, blocks: AsyncIterator[Buffer], part_bytes: int, lanes: int
    ) -> None:
        """obstore retries each part. The whole cannot be repeated here: its bytes are gone."""
        waited: float | None = None

        async def once_begun(asked_at: float) -> AsyncIterator[Buffer]:
            nonlocal waited
            waited = time.monotonic() - asked_at
            async for block in blocks:
                yield block

        def send(client: Client) -> Awaitable[object]:
            if waited is not None:
                raise PassingStorageError(f"cannot write {location}: the store refused a part")
            parts = once_begun(time.monotonic())
            return obstore.put_async(
                client, _key(location), parts, chunk_size=part_bytes, max_concurrency=lanes
            )

        await self._connection.send(Errand("write", location, send, part_bytes))
        # obstore does not tell when it asks again to begin an upload, but it pauses first.
        if (waited or 0) >= UPLOAD_PAUSE_SECONDS:
            note_doubtful_upload()

    async def delete(self, locations: Sequence[str]) -> None:
        async def remove(batch: Sequence[str]) -> None:
            with suppress(MissingObjectError):
                await self._ask("remove", batch[0], obstore.delete_async, list(map(_key, batch)))

        # Elsewhere than on S3, one missing object would end its whole batch.
        step = 1000 if self._scheme == "s3" else 1
        batches = (locations[at : at + step] for at in range(0, len(locations), step))
        await map_bounded(remove, batches, MOST_REQUESTS)

    async def copy(self, source: FileInfo, target: str) -> None:
        """Copy inside the store, whatever the size. On Azure the target may be empty meanwhile."""
        keys = _key(source.location), _key(target)

        def at_once() -> Awaitable[None]:
            return self._ask("write", target, obstore.copy_async, *keys, body_bytes=source.size)

        is_large = self._scheme == "s3" and source.size > ONE_COPY_BYTES  # one request is slow
        if is_large and self.traits.shares_uploads:
            starts = range(0, source.size, max(COPY_PART_BYTES, part_bytes_for(source.size)))
            await (await self._parts()).copy(source.location, target, starts)
        elif is_large:
            await self._copy_through_here(source, target)
        elif self._scheme == "az":
            # A copy that is under way may be a dead job's, of other bytes.
            seconds = self._connection.timeout * (4 + source.size / COPY_PART_BYTES)
            await retried(at_once, seconds, CopyPendingError)
            await retried(lambda: self._require_copied(source, target), seconds, CopyPendingError)
        else:
            try:
                await at_once()
            except CopyTooLargeError:  # GCS allows 30 seconds, which a copy across regions may need
                await self._copy_through_here(source, target)

    async def _require_copied(self, source: FileInfo, target: str) -> None:
        if (copied := await self.stat(target)) is None or copied.size != source.size:
            raise CopyPendingError(f"cannot write {target}: the store did not finish copying it")

    async def _copy_through_here(self, source: FileInfo, target: str) -> None:
        step = self.traits.window_bytes
        parts = (
            ByteRange(source, at, min(step, source.size - at)) for at in range(0, source.size, step)
        )
        blocks = read_ahead(self._read, parts, self.traits.windows_ahead)
        async with aclosing(blocks), self.create(target, source.size) as writer:
            async for block in blocks:
                await writer.write(block)

    async def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:
        """End the uploads that are open below a folder. Azure has no way to."""
        if self._scheme != "az":
            parts = await self._parts()
            doomed = [upload for upload in await parts.unfinished(folder) if chosen(upload[0])]
            await map_bounded(lambda upload: parts.abort(*upload), doomed, LEAST_REQUESTS)

    @cached_property
    def multipart(self) -> "Multipart":
        from shardmill_workers.storage.multipart import multipart_for

        return multipart_for(self._scheme, self._bucket, self._connection)

    async def _parts(self) -> "Parts":
        """The first use imports botocore, which a daemon's event loop must not wait for."""
        return cast("Parts", await asyncio.to_thread(lambda: self.multipart))

    def _location(self, key: str) -> str:
        return f"{self._scheme}://{self._bucket}/{key}"

    def _describe(self, meta: Any) -> FileInfo:
        modified = meta["last_modified"].timestamp()
        return FileInfo(self._location(meta["path"]), meta["size"], _version(meta), modified)

    def _files(self, found: Sequence[Any], folders: Collection[str]) -> list[FileInfo]:
        """Consoles and FUSE mounts mark a folder with an empty object, which is no file."""
        files = map(self._describe, found)
        real = (file for file in files if file.size or file.location not in folders)
        return sorted(real, key=lambda file: file.location)

    async def _ask(
        self,
        action: str,
        location: str,
        request: Callable[..., Awaitable[T]],
        *arguments: object,
        body_bytes: int = 0,
        once: bool = False,
    ) -> T:
        return await self._connection.ask(
            Errand(action, location, lambda client: request(client, *arguments), body_bytes, once)
        )
