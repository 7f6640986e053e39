"""Sends a bucket's requests: to its region, signed or not, and again where obstore does not."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.retrying import retried
from shardmill_workers.sizes import MIB
from shardmill_workers.storage.blob_clients import Client, Manner, new_client, s3_access
from shardmill_workers.storage.blob_errors import (
    BLOB_ERRORS,
    DeniedError,
    WrongRegionError,
    explain,
)
from shardmill_workers.storage.network import MissingObjectError, UnreachableError, timeout_seconds
from shardmill_workers.storage.request_slots import RequestSlots
from shardmill_workers.storage.s3_access import S3Access
from shardmill_workers.storage.scope import count_traffic

T = TypeVar("T")

_READS = ("read", "list")


class Errand(NamedTuple, Generic[T]):
    action: str
    location: str
    request: Callable[[Client], Awaitable[T]]
    body_bytes: int = 0
    once: bool = False
    """Nothing repeats it, not even obstore."""


class Connection:
    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self.timeout = timeout_seconds()
        self._s3: S3Access | None = None
        self._lock = threading.Lock()
        self._clients: dict[Manner, Client] = {}
        self._slots = RequestSlots()
        self._has_answered = False
        self._signs_reads = True

    async def ask(self, errand: Errand[T]) -> T:
        """Send a request, and again after a passing failure.

        obstore retries until the same deadline, so nothing that it has retried is repeated here.
        It leaves a listing that breaks off, a deletion whose answer is lost, and a busy answer
        for one object of a batch.
        """

        async def attempt() -> T:
            async with self._slots.one():
                return await self.send(errand)

        return await (attempt() if errand.once else retried(attempt, 2 * self.timeout))

    async def send(self, errand: Errand[T]) -> T:
        """Send a request, and again only if it was turned away before it had any effect."""
        if self._scheme != "s3":
            return await self._send_once(errand)
        access = await self.s3_access()
        send = self._read if errand.action in _READS else self._send_once
        try:
            return await send(errand)
        except WrongRegionError as error:
            if not await asyncio.to_thread(self._follow, access, error.region):
                raise
        return await send(errand)

    async def _read(self, errand: Errand[T]) -> T:
        """A public bucket may refuse our credentials, and a private one needs them."""
        signed = self._signs_reads
        try:
            return await self._send_once(errand, signed)
        except DeniedError as error:
            if self._s3 is None or not self._s3.may_sign:
                raise
            denial = error
        try:
            answer = await self._send_once(errand, not signed)
        except StorageError as error:
            # What a stranger is told, even that nothing is there, says little about our denial.
            is_telling = not signed or isinstance(error, WrongRegionError | PassingStorageError)
            raise (error if is_telling else denial) from None
        self._signs_reads = not signed
        return answer

    async def _send_once(self, errand: Errand[T], signed: bool = True) -> T:
        # The time-out runs while a body is being sent, so large bodies get a more patient client.
        # Until the store has answered, the client is hasty, so that a wrong endpoint is soon told.
        patience = int(self._has_answered)
        if errand.body_bytes > MIB:
            patience = 4 << (errand.body_bytes // (32 * MIB)).bit_length()
        manner = Manner(patience, signed, errand.once)
        count_traffic()
        try:
            client = self._clients.get(manner) or await asyncio.to_thread(self._connect, manner)
            answer = await errand.request(client)
        except BLOB_ERRORS as error:
            failure = explain(error, errand.action, errand.location)
            if isinstance(failure, UnreachableError) and not patience and not errand.once:
                raise StorageError(str(failure)) from None
            self._has_answered |= isinstance(failure, PassingStorageError | MissingObjectError)
            raise failure from None
        self._has_answered = True
        return answer

    async def s3_access(self) -> S3Access:
        return self._s3 or await asyncio.to_thread(self._find_s3)

    def _find_s3(self) -> S3Access:
        with self._lock:
            if self._s3 is None:
                access = self._naming_bucket(lambda: s3_access(self._bucket))
                self._signs_reads, self._s3 = not access.tries_unsigned_first, access
            return self._s3

    def _follow(self, used: S3Access, region: str | None) -> bool:
        """Turn to the bucket's own region, unless another request has done so."""
        with self._lock:
            if self._s3 is used and (moved := used.in_its_region(region, self.timeout)):
                self._clients = {}
                self._s3 = moved
            return self._s3 is not used

    def _connect(self, manner: Manner) -> Client:
        with self._lock:
            if manner not in self._clients:
                self._clients[manner] = self._naming_bucket(
                    lambda: new_client(self._scheme, self._bucket, self._s3, self.timeout, manner)
                )
            return self._clients[manner]

    def _naming_bucket(self, setup: Callable[[], T]) -> T:
        try:
            return setup()
        except StorageError as error:
            raise type(error)(f"cannot use {self._scheme}://{self._bucket}: {error}") from None
