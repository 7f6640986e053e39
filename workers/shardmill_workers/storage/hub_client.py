"""Requests to the Hugging Face hub, each with a time-out.

huggingface_hub gives the endpoint, the token and the addresses. It sends none of these requests,
since its listings wait for ever.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import httpx
from huggingface_hub import constants, get_token, hf_hub_url

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.retrying import retried
from shardmill_workers.storage.network import (
    TIMEOUT_VARIABLE,
    MissingObjectError,
    timeout_seconds,
)
from shardmill_workers.storage.scope import count_traffic

T = TypeVar("T")

MOST_REQUESTS = 16
_URL = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?+(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert/[^/]+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)
_MOST_REDIRECTS = 10
_CAUSES = {
    "GatedRepo": "the repository is gated; accept its terms on the hub, and set HF_TOKEN",
    "RepoNotFound": "there is no such repository; check its name, or set HF_TOKEN if it is private",
    "RevisionNotFound": "the repository has no such revision",
}


class HubAwayError(StorageError):
    """The hub cannot be reached, or must not be."""


class RefusedError(StorageError):
    pass


class Place(NamedTuple):
    kind: str
    name: str
    revision: str
    path: str = ""

    @classmethod
    def of(cls, url: str) -> "Place | None":
        """None for a URL that names no repository, such as that of their owner."""
        if (match := _URL.fullmatch(url)) is None:
            return None
        revision = unquote(match["revision"] or "main")
        if not revision.strip("."):
            return None
        return cls(match["kind"] or "model", match["name"], revision, match["path"] or "")

    def file_address(self) -> str:
        return hf_hub_url(self.name, self.path, repo_type=self.kind, revision=self.revision)

    def tree_address(self) -> str:
        repository = f"{constants.ENDPOINT}/api/{self.kind}s/{self.name}"
        parts = (quote(part, safe="") for part in (self.revision, self.path) if part)
        return "/".join([repository, "tree", *parts])


def refusal(status: int, code: str | None, failure: str) -> StorageError:
    """`code` is the answer's X-Error-Code. Its body may hold anything, and is not shown."""
    if code in _CAUSES or status == 401:  # to a stranger, a missing repository is a private one
        return RefusedError(f"{failure}: {_CAUSES.get(code or '', _CAUSES['RepoNotFound'])}")
    if status == 404:
        return MissingObjectError(f"{failure}: it does not exist, or was removed while the job ran")
    if status in (408, 429) or status >= 500:
        return PassingStorageError(f"{failure}: the hub answers {status}; try again later")
    return RefusedError(f"{failure}: the hub refuses ({status}); check the name and HF_TOKEN")


class HubClient:
    """The methods but `ask` block, and are for the request that it is given."""

    def __init__(self) -> None:
        self.timeout = timeout_seconds()
        # A compressed answer would have neither the file's length nor its ranges.
        self._http = httpx.Client(timeout=self.timeout, headers={"Accept-Encoding": "identity"})
        self._has_answered = False
        self._threads = ThreadPoolExecutor(MOST_REQUESTS)  # the loop's own are few, and write files

    async def ask(self, failure: str, request: Callable[[], T]) -> T:
        if constants.HF_HUB_OFFLINE:
            raise HubAwayError(f"{failure}: HF_HUB_OFFLINE is set")

        async def attempt() -> T:
            count_traffic()
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, request)
            except httpx.HTTPStatusError as error:
                answer = error.response
                code = answer.headers.get("x-error-code")
                raise refusal(answer.status_code, code, failure) from None
            except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol):
                kind = PassingStorageError if self._has_answered else HubAwayError
                raise kind(
                    f"{failure}: cannot reach the hub; check the network and HF_ENDPOINT"
                ) from None
            except httpx.TimeoutException:
                raise PassingStorageError(
                    f"{failure}: the hub stopped answering, and the request timed out; "
                    f"try again, or raise {TIMEOUT_VARIABLE}"
                ) from None
            except httpx.LocalProtocolError:  # its text would show the token
                raise StorageError(f"{failure}: HF_TOKEN holds an odd character") from None
            except httpx.RequestError:
                raise PassingStorageError(
                    f"{failure}: the connection keeps breaking; try again later"
                ) from None
            except (ValueError, LookupError, TypeError, httpx.InvalidURL):
                raise StorageError(
                    f"{failure}: the answer is not the hub's; check the name and HF_ENDPOINT"
                ) from None

        return await retried(attempt, 2 * self.timeout)

    @staticmethod
    def _credentials(address: str) -> dict[str, str]:
        """Only the hub itself gets the token; large files come from other hosts."""
        token = get_token() if address.startswith(f"{constants.ENDPOINT}/") else None
        return {"Authorization": f"Bearer {token}"} if token else {}

    @contextmanager
    def get(self, address: str, **headers: str) -> Iterator[httpx.Response]:
        headers |= self._credentials(address)
        with self._http.stream("GET", address, headers=headers, follow_redirects=True) as answer:
            self._has_answered = True
            answer.raise_for_status()
            yield answer

    def head(self, address: str) -> dict[str, str]:
        """The hub's own headers about a file, which those of its other hosts do not repeat."""
        found: dict[str, str] = {}
        for _ in range(_MOST_REDIRECTS):
            answer = self._http.head(address, headers=self._credentials(address))
            self._has_answered = True
            found |= answer.headers
            if answer.next_request is None:
                answer.raise_for_status()
            if answer.next_request is None or "x-linked-size" in found:
                return found
            address = str(answer.next_request.url)
        raise ValueError("the redirects do not end")

    async def tree(self, place: Place, failure: str, *, recursive: bool) -> list[dict[str, Any]]:
        """The entries of a folder, each with its `type` and `path`, and a file's `version`."""

        def page() -> tuple[list[dict[str, Any]], str]:
            with self.get(address) as answer:
                answer.read()
            return list(map(_entry, answer.json())), answer.links.get("next", {}).get("url", "")

        entries, address = [], f"{place.tree_address()}?recursive={str(recursive).lower()}"
        while address:
            more, address = await self.ask(failure, page)
            entries += more
        return entries


def _entry(listed: dict[str, Any]) -> dict[str, Any]:
    entry = {"type": listed["type"], "path": listed["path"]}
    if entry["type"] == "file":  # the hash is the one that the file's ETag gives
        entry |= {"size": listed["size"], "version": (listed.get("lfs") or listed)["oid"]}
    return entry
