"""Where each store serves a bucket, and how a request that obstore cannot send is signed."""

import base64
import hashlib
import hmac
import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from email.utils import formatdate
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from botocore.auth import UNSIGNED_PAYLOAD, S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.storage.base import Buffer
from shardmill_workers.storage.blob_clients import azure_secrets
from shardmill_workers.storage.google_credentials import google_settings
from shardmill_workers.storage.s3_access import S3Access, from_environment, is_on

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Signer(ABC):
    """Making one may block, and so may signing."""

    address: str
    """The bucket's URL."""
    ca_bundle: str | None = None

    @abstractmethod
    def sign(self, request: AWSRequest, body: Sequence[Buffer]) -> None: ...


class _WithKnownHash(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: AWSRequest) -> str:
        return str(request.context["hash"])


def _sha256(body: Sequence[Buffer]) -> str:
    digest = hashlib.sha256()
    for block in body:
        digest.update(block)
    return digest.hexdigest()


class S3Signer(Signer):
    def __init__(self, access: S3Access) -> None:
        self._access, self._config = access, access.settings(signed=True)["config"]
        self.address, self.ca_bundle = access.bucket_address(), access.ca_bundle

    def _credentials(self) -> Credentials:
        if self._access.credentials is None:
            names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
            return Credentials(*map(from_environment, names))
        found = self._access.credentials()
        return Credentials(found["access_key_id"], found["secret_access_key"], found["token"])

    def sign(self, request: AWSRequest, body: Sequence[Buffer]) -> None:
        if os.environ.get("AWS_REQUEST_PAYER") == "requester" or is_on("AWS_REQUEST_PAYER"):
            request.headers["x-amz-request-payer"] = "requester"
        if not self._config["skip_signature"]:
            skips_body = self._config.get("unsigned_payload") or is_on("AWS_UNSIGNED_PAYLOAD")
            request.context["hash"] = UNSIGNED_PAYLOAD if skips_body else _sha256(body)
            _WithKnownHash(self._credentials(), "s3", self._config["region"]).add_auth(request)


class AzureSigner(Signer):
    """By the account's key or a shared access signature."""

    def __init__(self, container: str) -> None:
        self._secrets = azure_secrets()
        service = f"https://{self._secrets['account_name']}.blob.core.windows.net"
        self.address = f"{self._secrets.get('endpoint', service).rstrip('/')}/{container}"

    def sign(self, request: AWSRequest, body: Sequence[Buffer]) -> None:
        request.headers["x-ms-date"] = formatdate(usegmt=True)
        request.headers["x-ms-version"] = "2021-08-06"
        url, account = urlsplit(request.url), self._secrets["account_name"]
        if "account_key" not in self._secrets:
            token = quote(unquote(self._secrets["sas_key"]).strip().lstrip("?"), safe="=&")
            request.url += f"{'&' if url.query else '?'}{token}"
            return
        own = sorted(item for item in request.headers.items() if item[0].startswith("x-ms-"))
        length = str(sum(map(len, body)) or "")
        lines = [request.method, "", "", length, *[""] * 8]  # the standard headers, in order
        lines += [*map(":".join, own), f"/{account}{url.path}"]
        lines += map(":".join, sorted(parse_qsl(url.query)))
        key = base64.b64decode(self._secrets["account_key"])
        signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256"))
        request.headers["Authorization"] = f"SharedKey {account}:{signature.decode()}"


class GoogleSigner(Signer):
    """Takes credentials in the order that obstore does."""

    def __init__(self, bucket: str, timeout: float) -> None:
        path = from_environment("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
        text = Path(path).read_text() if path else from_environment("GOOGLE_SERVICE_ACCOUNT_KEY")
        self._account = json.loads(text or "{}")
        service = from_environment("GOOGLE_BASE_URL") or self._account.get("gcs_base_url")
        self.address = f"{(service or 'https://storage.googleapis.com').rstrip('/')}/{bucket}"
        self._timeout, self._lock = timeout, threading.Lock()
        self._federated = google_settings(timeout).get("credential_provider")
        self._credentials: Any = None

    def sign(self, request: AWSRequest, body: Sequence[Buffer]) -> None:
        token = from_environment("GOOGLE_BEARER_TOKEN")
        if token or not (self._account.get("disable_oauth") or is_on("GOOGLE_SKIP_SIGNATURE")):
            with self._lock:
                token = token or (self._federated()["token"] if self._federated else self._token())
            request.headers["Authorization"] = f"Bearer {token}"

    def _token(self) -> str:
        import google.auth
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request
        from google.oauth2.service_account import Credentials as ServiceAccount

        from_info: Any = ServiceAccount.from_service_account_info
        try:
            if self._credentials is None and self._account:
                own = from_info(self._account, scopes=_GOOGLE_SCOPES)
                self._credentials = own.with_always_use_jwt_access(True)
            elif self._credentials is None:
                self._credentials = google.auth.default(_GOOGLE_SCOPES)[0]
            if not self._credentials.valid:
                self._credentials.refresh(partial(Request(), timeout=self._timeout))
        except (GoogleAuthError, ValueError) as error:  # its text may hold a token
            kind = PassingStorageError if isinstance(error, TransportError) else StorageError
            raise kind(f"got no token from Google ({type(error).__name__})") from None
        return str(self._credentials.token)
