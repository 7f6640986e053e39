"""S3, Azure Blob Storage and Google Cloud Storage, through obstore."""

import asyncio
import atexit
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import obstore

from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import PassingStorageError, StorageError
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
)
from shardmill_workers.storage.blob_clients import (
    Client,
    new_client,
    store_settings,
    timeout_seconds,
)
from shardmill_workers.storage.blob_errors import (
    BLOB_ERRORS,
    MissingObjectError,
    UnreachableError,
    changed,
    explain,
)
from shardmill_workers.storage.blob_writer import HELD_BYTES, BlobWriter, part_bytes_for
from shardmill_workers.storage.scope import count_traffic, note_doubtful_upload

if TYPE_CHECKING:
    from shardmill_workers.storage.aws import Bucket

# An obstore thread that is still handing over its last answer when Python ends aborts the process.
atexit.register(time.sleep, 0.02)

T = TypeVar("T")

MOST_REQUESTS = 32
ONE_COPY_BYTES = 256 * MIB
COPY_PART_BYTES = 128 * MIB
_UPLOAD_PAUSE_SECONDS = 0.5
_PAUSE_SECONDS = 0.05


def _key(location: str) -> str:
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
        self._timeout = timeout_seconds()
        self._lock = threading.Lock()
        self._settings: dict[str, Any] | None = None
        self._clients: dict[int, Client] = {}
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}
        self._has_answered = False
        self._aws_bucket: Bucket | None = None

    async def stat(self, location: str) -> FileInfo | None:
        if not (key := _key(location)):
            return None
        with suppress(MissingObjectError):
            return self._describe(await self._ask("read", location, obstore.head_async, key))
        return None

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
            raise StorageError(
                f"{file.location} ends before byte {end:,}: it was cut short; copy it again"
            )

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

    async def put(self, location: str, blocks: Collection[Buffer]) -> None:
        def send(client: Client) -> Awaitable[object]:
            return obstore.put_async(client, _key(location), iter(blocks), use_multipart=False)

        await self._ask("write", location, send, body_bytes=sum(map(len, blocks)))

    async def put_in_parts(
        self, location: str, blocks: AsyncIterator[Buffer], part_bytes: int, lanes: int
    ) -> None:
        """obstore retries each part. The whole cannot be repeated here: its bytes are gone."""
        begun_at = 0.0

        async def once_begun() -> AsyncIterator[Buffer]:
            nonlocal begun_at
            begun_at = time.monotonic()
            async for block in blocks:
                yield block

        count_traffic()
        try:
            client, asked_at = await self._client(part_bytes), time.monotonic()
            await obstore.put_async(
                client, _key(location), once_begun(), chunk_size=part_bytes, max_concurrency=lanes
            )
        except BLOB_ERRORS as error:
            raise explain(error, "write", location) from None
        # obstore does not tell when it asks again to begin an upload, but it pauses first.
        if begun_at - asked_at >= _UPLOAD_PAUSE_SECONDS:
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
        """Copy inside the store, whatever the size."""
        keys = _key(source.location), _key(target)
        if self._scheme == "s3" and source.size > ONE_COPY_BYTES:
            part_bytes = max(COPY_PART_BYTES, part_bytes_for(source.size))
            count_traffic(requests=2 + -(-source.size // part_bytes))
            await asyncio.to_thread(
                lambda: self._aws().copy_in_parts(*keys, source.size, part_bytes)
            )
            return
        await self._ask("write", target, obstore.copy_async, *keys, body_bytes=source.size)
        if self._scheme == "az":
            await self._await_copy(source, target)

    async def _await_copy(self, source: FileInfo, target: str) -> None:
        """Azure may go on copying after it has answered; the target is empty until then."""
        deadline = time.monotonic() + self._timeout * (4 + source.size / COPY_PART_BYTES)
        while (copied := await self.stat(target)) is None or copied.size != source.size:
            if time.monotonic() > deadline:
                raise StorageError(f"cannot write {target}: the store did not finish copying it")
            await asyncio.sleep(0.5)

    async def abort_uploads(self, folder: str, chosen: Callable[[str], bool]) -> None:
        """End what dead writers began below a folder. Only S3 has a way to."""

        def abort() -> None:
            bucket = self._aws()
            for key, upload in bucket.unfinished_uploads(f"{_key(folder)}/".lstrip("/")):
                if chosen(self._location(key)):
                    bucket.abort_upload(key, upload)

        if self._scheme == "s3":
            await asyncio.to_thread(abort)

    def _aws(self) -> "Bucket":
        from shardmill_workers.storage.aws import Bucket

        self._aws_bucket = self._aws_bucket or Bucket(self._bucket, 2 * self._timeout)
        return self._aws_bucket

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

    async def _client(self, body_bytes: int) -> Client:
        # The time-out runs while a body is being sent, so large bodies get a more patient client.
        patience = 1 if body_bytes <= MIB else 4 << (body_bytes // (32 * MIB)).bit_length()
        return self._clients.get(patience) or await asyncio.to_thread(self._connect, patience)

    def _connect(self, patience: int) -> Client:
        with self._lock:
            if self._settings is None:
                try:
                    self._settings = store_settings(self._scheme)
                except StorageError as error:
                    bucket = f"{self._scheme}://{self._bucket}"
                    raise StorageError(f"cannot use {bucket}: {error}") from None
            if patience not in self._clients:
                pause = _UPLOAD_PAUSE_SECONDS if patience > 1 else _PAUSE_SECONDS
                self._clients[patience] = new_client(
                    self._scheme, self._bucket, self._settings, patience * self._timeout, pause
                )
            return self._clients[patience]

    def _request_slots(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if (slots := self._slots.get(loop)) is None:
            living = {key: old for key, old in list(self._slots.items()) if not key.is_closed()}
            slots = asyncio.Semaphore(MOST_REQUESTS)
            self._slots = {**living, loop: slots}
        return slots

    async def _ask(
        self,
        action: str,
        location: str,
        request: Callable[..., Awaitable[T]],
        *arguments: object,
        body_bytes: int = 0,
    ) -> T:
        """Send a request that is safe to repeat.

        obstore's own retries are brief, so that a wrong endpoint is reported soon. These outlast
        the restart of a store that has answered before, and cover the faults that obstore leaves.
        """
        deadline, pause = time.monotonic() + 2 * self._timeout, 0.1
        while True:
            count_traffic()
            try:
                async with self._request_slots():
                    answer = await request(await self._client(body_bytes), *arguments)
            except BLOB_ERRORS as error:
                failure = explain(error, action, location)
            except PassingStorageError as error:
                failure = error
            else:
                self._has_answered = True
                return answer
            never_there = isinstance(failure, UnreachableError) and not self._has_answered
            if never_there:
                raise StorageError(str(failure))
            if not isinstance(failure, PassingStorageError) or time.monotonic() > deadline:
                raise failure
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 5)
