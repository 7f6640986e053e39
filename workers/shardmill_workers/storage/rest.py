"""Sends the requests that obstore has no call for, with its settings and the same retries.

botocore's signer and connections serve every store. Its client would add 20 MB to each worker.
"""

import asyncio
import os
import ssl
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, SSLError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from shardmill_workers.concurrency import with_grace
from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.storage import locations
from shardmill_workers.storage.base import Buffer
from shardmill_workers.storage.blob_clients import VARIABLE_PREFIXES
from shardmill_workers.storage.blob_connection import Connection, Errand
from shardmill_workers.storage.blob_errors import explain_answer
from shardmill_workers.storage.s3_access import S3Access, from_environment, is_on
from shardmill_workers.storage.scope import note_doubtful_upload
from shardmill_workers.storage.signing import AzureSigner, GoogleSigner, S3Signer, Signer

_AT_ONCE = 32
_GRACE_SECONDS = 5


class Request(NamedTuple):
    method: str
    location: str
    query: Mapping[str, object] = {}
    headers: Mapping[str, str] = {}
    body: Sequence[Buffer] = ()
    wanted: str = ""
    """The element or header without which an answer counts as broken off."""

    @property
    def outlasts_a_cancel(self) -> bool:
        """Whether it begins or completes an upload, and so could undo a job's clean-up."""
        return self.method == "POST" or self.query.get("comp") == "blocklist"


class Answer(NamedTuple):
    headers: Mapping[str, str]
    tree: ElementTree.Element
    wanted: str


class Rest:
    def __init__(self, scheme: str, bucket: str, connection: Connection) -> None:
        self._scheme, self._bucket, self._connection = scheme, bucket, connection
        self._threads = ThreadPoolExecutor(_AT_ONCE)  # the loop's own are few, and others need them
        self._lock = threading.Lock()
        self._routes: dict[S3Access | None, tuple[Signer, URLLib3Session]] = {}

    async def ask(self, request: Request, action: str = "write") -> Answer:
        async def send(_client: object) -> Answer:
            access = await self._connection.s3_access() if self._scheme == "s3" else None
            loop = asyncio.get_running_loop()
            sent = loop.run_in_executor(self._threads, self._send, request, action, access)
            try:
                return await (
                    with_grace(sent, _GRACE_SECONDS) if request.outlasts_a_cancel else sent
                )
            except PassingStorageError:
                if request.method == "POST" and "uploads" in request.query:
                    note_doubtful_upload()
                raise

        return await self._connection.ask(Errand("write", request.location, send))

    def _connect(self, access: S3Access | None) -> tuple[Signer, URLLib3Session]:
        timeout, prefix = self._connection.timeout, VARIABLE_PREFIXES[self._scheme]
        signer: Signer
        if access is not None:
            signer = S3Signer(access)
        elif self._scheme == "az":
            signer = AzureSigner(self._bucket)
        else:
            signer = GoogleSigner(self._bucket, timeout)
        proxies = get_environ_proxies(signer.address)
        if proxy := from_environment(f"{prefix}_PROXY_URL"):
            proxies = dict.fromkeys(["http", "https"], proxy)
        return signer, URLLib3Session(
            verify=not is_on(f"{prefix}_ALLOW_INVALID_CERTIFICATES") and _authorities(signer),
            proxies=proxies,
            timeout=2 * timeout,
            max_pool_connections=_AT_ONCE,
        )

    def _send(self, request: Request, action: str, access: S3Access | None) -> Answer:
        with self._lock:
            if access not in self._routes:
                self._routes = {access: self._connect(access)}
            signer, session = self._routes[access]
        url = f"{signer.address}/{quote(locations.split_url(request.location)[2])}"
        if request.query:
            url += f"?{urlencode(request.query, quote_via=quote)}"
        made = AWSRequest(request.method, url, request.headers)
        made.headers["Content-Length"] = str(sum(map(len, request.body)))
        signer.sign(made, request.body)
        (prepared := made.prepare()).body = request.body or None  # sent block by block, uncopied
        prepared.headers["Content-Length"] = made.headers["Content-Length"]
        failure = f"cannot {action} {request.location}"
        try:
            answer = session.send(prepared)
            is_sound = answer.status_code < 300
            tree = ElementTree.fromstring((is_sound and answer.content.strip()) or "<Empty/>")
        except (BotoCoreError, ElementTree.ParseError) as error:  # its text shows the endpoint
            if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StorageError(
                    f"{failure}: the store's TLS certificate is not trusted; "
                    "name its CA in SSL_CERT_FILE"
                ) from None
            raise PassingStorageError(
                f"{failure}: the connection to the store keeps breaking; try again later"
            ) from None
        if not is_sound or tree.tag.endswith("Error"):  # S3 may fail after it has sent 200
            text = answer.content.decode(errors="replace")
            raise explain_answer(answer.status_code, text, action, request.location)
        name = request.wanted
        wanted = name and (tree.findtext(f".//{{*}}{name}") or answer.headers.get(name, ""))
        if name and not wanted:
            raise PassingStorageError(f"{failure}: the store's answers lack their {name}")
        return Answer(answer.headers, tree, wanted)


def _authorities(signer: Signer) -> str | bool:
    """The machine's own, which obstore trusts, before those that botocore brings."""
    chosen = signer.ca_bundle and os.path.expanduser(signer.ca_bundle)
    return chosen or ssl.get_default_verify_paths().cafile or True
