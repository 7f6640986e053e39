"""Uploads whose parts come from any process, in any order. obstore's stay inside one call."""

import asyncio
import base64
import hashlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote
from xml.sax.saxutils import escape

from shardmill_workers.concurrency import map_bounded, uninterrupted
from shardmill_workers.errors import StorageError
from shardmill_workers.storage import locations
from shardmill_workers.storage.base import Buffer, Upload, UploadLostError
from shardmill_workers.storage.blob_connection import Connection
from shardmill_workers.storage.blob_errors import DeniedError
from shardmill_workers.storage.network import MissingObjectError
from shardmill_workers.storage.rest import Request, Rest
from shardmill_workers.storage.s3_access import is_on
from shardmill_workers.storage.scope import count_traffic

_COPIES_AT_ONCE = 32
_ABORT_SECONDS = 5


class Multipart(ABC):
    """Parts are numbered from 1. Sending one again replaces it."""

    def __init__(self, rest: Rest, prefix: str) -> None:
        self._rest, self._prefix = rest, prefix
        self._mark_header = f"{prefix}-meta-upload"

    async def begin(self, location: str) -> Upload:
        mark = uuid.uuid4().hex
        return Upload(location, await self._begin(location, mark), mark)

    async def put_part(self, upload: Upload, number: int, data: Sequence[Buffer]) -> str:
        """Return the tag by which `complete` knows it."""
        count_traffic(requests=0, bytes_written=sum(map(len, data)))
        return await self._put_part(upload, number, data)

    async def complete(self, upload: Upload, tags: Sequence[str]) -> None:
        """Make the object appear. Harmless if this upload has done so before."""
        try:
            await self._complete(upload, tags)
        except UploadLostError:
            with suppress(MissingObjectError, DeniedError):  # some may not know what is missing
                asked = Request("HEAD", upload.location, headers=self._own_key())
                if (await self._rest.ask(asked)).headers.get(self._mark_header) == upload.mark:
                    return
            raise

    def _own_key(self, use: str = "") -> dict[str, str]:
        return _customer_key(use) if self._prefix == "x-amz" else {}

    @abstractmethod
    async def _begin(self, location: str, mark: str) -> str: ...

    @abstractmethod
    async def _put_part(self, upload: Upload, number: int, data: Sequence[Buffer]) -> str: ...

    @abstractmethod
    async def _complete(self, upload: Upload, tags: Sequence[str]) -> None: ...


class AzureBlocks(Multipart):
    """Azure's uploads need no beginning, and cannot be aborted. Only names set them apart."""

    async def _begin(self, location: str, mark: str) -> str:
        return mark[:27]  # a blob's blocks must have names of one length, and obstore's have 32

    async def _put_part(self, upload: Upload, number: int, data: Sequence[Buffer]) -> str:
        name = base64.b64encode(f"{upload.id}{number:05}".encode()).decode()
        query = {"comp": "block", "blockid": name}
        await self._rest.ask(Request("PUT", upload.location, query, body=data))
        return name

    async def _complete(self, upload: Upload, tags: Sequence[str]) -> None:
        blocks = "".join(f"<Latest>{tag}</Latest>" for tag in tags)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        headers = {self._mark_header: upload.mark}
        await self._rest.ask(
            Request("PUT", upload.location, {"comp": "blocklist"}, headers, [body])
        )


class Parts(Multipart):
    """S3's protocol, which GCS speaks too."""

    async def _begin(self, location: str, mark: str) -> str:
        headers = {self._mark_header: mark}
        if self._prefix == "x-amz":
            headers |= _customer_key("") or _encryption()
        request = Request("POST", location, {"uploads": ""}, headers, wanted="UploadId")
        return (await self._rest.ask(request)).wanted

    def _part(self, upload: Upload, number: int) -> Request:
        query = {"partNumber": number, "uploadId": upload.id}
        return Request("PUT", upload.location, query, self._own_key(), wanted="ETag")

    async def _put_part(self, upload: Upload, number: int, data: Sequence[Buffer]) -> str:
        return (await self._rest.ask(self._part(upload, number)._replace(body=data))).wanted

    async def _complete(self, upload: Upload, tags: Sequence[str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(tag)}</ETag></Part>"
            for number, tag in enumerate(tags, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        query = {"uploadId": upload.id}
        await self._rest.ask(Request("POST", upload.location, query, self._own_key(), [body]))

    async def abort(self, location: str, upload: str) -> None:
        with suppress(UploadLostError, MissingObjectError):
            request = Request("DELETE", location, {"uploadId": upload})
            await self._rest.ask(request, "abort the upload of")

    async def copy(self, source: str, target: str, starts: range) -> None:
        """Inside S3. `starts` has each part's first byte, and stops at the object's size."""

        async def copy_part(start: int) -> str:
            last = min(start + starts.step, starts.stop) - 1
            headers = {
                "x-amz-copy-source": quote(source.removeprefix("s3://")),
                "x-amz-copy-source-range": f"bytes={start}-{last}",
                **self._own_key(),
                **self._own_key("copy-source-"),
            }
            part = self._part(upload, starts.index(start) + 1)._replace(headers=headers)
            return (await self._rest.ask(part)).wanted

        upload = await self.begin(target)
        try:
            await self.complete(upload, await map_bounded(copy_part, starts, _COPIES_AT_ONCE))
        except BaseException:
            with suppress(StorageError, TimeoutError):
                await uninterrupted(asyncio.wait_for(self.abort(target, upload.id), _ABORT_SECONDS))
            raise

    async def unfinished(self, folder: str) -> list[tuple[str, str]]:
        """The location and id of each upload that is open below a folder."""
        scheme, bucket, key = locations.split_url(folder)
        top, prefix = f"{scheme}://{bucket}", f"{key}/".lstrip("/")
        uploads, server = await self._list(top, prefix)
        if prefix and "minio" in server.lower():  # it takes a prefix for a whole key
            uploads, _ = await self._list(top, "")
        return [(f"{top}/{key}", upload) for key, upload in uploads if key.startswith(prefix)]

    async def _list(self, top: str, prefix: str) -> tuple[set[tuple[str, str]], str]:
        uploads: set[tuple[str, str]] = set()
        query = {"uploads": "", "prefix": prefix}
        while True:
            request = Request("GET", top, query)
            headers, page, _ = await self._rest.ask(request, "list the unfinished uploads in")
            listed = {
                (upload.findtext("{*}Key", ""), upload.findtext("{*}UploadId", ""))
                for upload in page.iterfind("{*}Upload")
            }
            if page.findtext("{*}IsTruncated") != "true" or listed <= uploads:
                return uploads | listed, headers.get("Server", "")
            uploads |= listed
            query["key-marker"] = page.findtext("{*}NextKeyMarker", "")
            query["upload-id-marker"] = page.findtext("{*}NextUploadIdMarker", "")


def multipart_for(scheme: str, bucket: str, connection: Connection) -> Multipart:
    rest = Rest(scheme, bucket, connection)
    if scheme == "az":
        return AzureBlocks(rest, "x-ms")
    return Parts(rest, "x-amz" if scheme == "s3" else "x-goog")


def _encryption() -> dict[str, str]:
    """The settings that obstore applies to what it writes itself."""
    settings = {
        "": os.environ.get("AWS_SERVER_SIDE_ENCRYPTION"),
        "-aws-kms-key-id": os.environ.get("AWS_SSE_KMS_KEY_ID"),
        "-bucket-key-enabled": "true" if is_on("AWS_SSE_BUCKET_KEY_ENABLED") else None,
    }
    return {f"x-amz-server-side-encryption{end}": text for end, text in settings.items() if text}


def _customer_key(use: str) -> dict[str, str]:
    if os.environ.get("AWS_SERVER_SIDE_ENCRYPTION") != "sse-c":
        return {}
    key = os.environ.get("AWS_SSE_CUSTOMER_KEY_BASE64", "")
    digest = base64.b64encode(hashlib.md5(base64.b64decode(key), usedforsecurity=False).digest())
    fields = {"algorithm": "AES256", "key": key, "key-MD5": digest.decode()}
    return {f"x-amz-{use}server-side-encryption-customer-{n}": text for n, text in fields.items()}
