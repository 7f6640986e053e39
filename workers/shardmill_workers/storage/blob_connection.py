"""Sends a bucket's requests: to its region, signed or not, and again where obstore does not."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.retrying import retried
from shardmill_workers.sizes import MIB
from shardmill_workers.storage.blob_clients import Client, new_client, s3_access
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
Request = Callable[[Client], Awaitable[T]]

_READS = ("read", "list")


class Connection:
    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self.timeout = timeout_seconds()
        self._s3: S3Access | None = None
        self._lock = threading.Lock()
        self._clients: dict[tuple[int, bool, bool], Client] = {}
        self._slots = RequestSlots()
        self._has_answered = False
        self._signs_reads = True

    async def ask(
        self,
        action: str,
        location: str,
        request: Request[T],
        body_bytes: int = 0,
        once: bool = False,
    ) -> T:
        """Send a request that is safe to repeat, or with `once`, one that is not.

        obstore retries until the same deadline, so nothing that it has retried is repeated here.
        It leaves a listing that breaks off, a deletion whose answer is lost, and a busy answer
        for one object of a batch.
        """

        async def attempt() -> T:
            async with self._slots.one():
                return await self.send(action, location, request, body_bytes, once)

        return await (attempt() if once else retried(attempt, 2 * self.timeout))

    async def send(
        self, action: str, location: str, request: Request[T], body_bytes: int, once: bool = False
    ) -> T:
        """Send a request, and again only if it was turned away before it had any effect."""
        send = partial(self._send_once, action, location, request, body_bytes, once)
        if self._scheme != "s3":
            return await send(True)
        access = await self.s3_access()
        send_to_s3 = partial(self._read, send) if action in _READS else partial(send, True)
        try:
            return await send_to_s3()
        except WrongRegionError as error:
            if not await asyncio.to_thread(self._follow, access, error.region):
                raise
        return await send_to_s3()

    async def _read(self, send: Callable[[bool], Awaitable[T]]) -> T:
        """A public bucket may refuse our credentials, and a private one needs them."""
        signed = self._signs_reads
        try:
            return await send(signed)
        except DeniedError as error:
            if self._s3 is None or not self._s3.may_sign:
                raise
            denial = error
        try:
            answer = await send(not signed)
        except StorageError as error:
            # What a stranger is told, even that nothing is there, says little about our denial.
            is_telling = not signed or isinstance(error, WrongRegionError | PassingStorageError)
            raise (error if is_telling else denial) from None
        self._signs_reads = not signed
        return answer

    async def _send_once(
        self,
        action: str,
        location: str,
        request: Request[T],
        body_bytes: int,
        once: bool,
        signed: bool,
    ) -> T:
        # The time-out runs while a body is being sent, so large bodies get a more patient client.
        # Until the store has answered, the client is hasty, so that a wrong endpoint is soon told.
        patience = int(self._has_answered)
        if body_bytes > MIB:
            patience = 4 << (body_bytes // (32 * MIB)).bit_length()
        count_traffic()
        try:
            client = self._clients.get((patience, signed, once))
            answer = await request(
                client or await asyncio.to_thread(self._connect, patience, signed, once)
            )
        except BLOB_ERRORS as error:
            failure = explain(error, action, location)
            if isinstance(failure, UnreachableError) and not patience:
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

    def _connect(self, patience: int, signed: bool, once: bool) -> Client:
        with self._lock:
            if (patience, signed, once) not in self._clients:
                self._clients[patience, signed, once] = self._naming_bucket(
                    lambda: new_client(
                        self._scheme, self._bucket, self._s3, self.timeout, patience, signed, once
                    )
                )
            return self._clients[patience, signed, once]

    def _naming_bucket(self, setup: Callable[[], T]) -> T:
        try:
            return setup()
        except StorageError as error:
            raise type(error)(f"cannot use {self._scheme}://{self._bucket}: {error}") from None
