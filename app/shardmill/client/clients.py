"""`Client` and `AsyncClient`: two ways of carrying out the calls in `calls`."""

import asyncio
import functools
import os
import re
import ssl
import time
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

import httpx

from shardmill.client import calls
from shardmill.client.calls import Link, Steps
from shardmill_workers.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

DEFAULT_URL = "http://127.0.0.1:8000"
# Clusters often set HTTP_PROXY, and a proxy cannot reach this machine's loopback.
NO_PROXY = {f"all://{host}": None for host in ("127.0.0.1", "localhost", "[::1]")}


class _Connection(Generic[Http]):
    _http_type: ClassVar[Any]

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 30.0,
        retry_seconds: float = 120.0,
    ) -> None:
        """Talk to the daemon at `url`.

        `url`, `token` and `ca_file` default to SHARDMILL_SERVER, SHARDMILL_TOKEN and
        SHARDMILL_CA_FILE. `timeout` bounds each request. A call that meets a full queue or a
        restarting daemon is repeated for up to `retry_seconds`, as `Retry-After` directs.
        """
        self.url = _checked_url(url or os.environ.get("SHARDMILL_SERVER") or DEFAULT_URL)
        token = (os.environ.get("SHARDMILL_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise UsageError("a token must be printable ASCII, without spaces", "token")
        self._http: Http = self._http_type(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=_trust(ca_file or os.environ.get("SHARDMILL_CA_FILE")),
            mounts=NO_PROXY,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._link = Link(self._http, self.url, timeout, retry_seconds)


def _checked_url(text: str) -> str:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        is_plain = url.host and not (url.userinfo or url.query or url.fragment)
        if url.scheme in ("http", "https") and is_plain and (url.port or 0) < 1 << 16:
            return str(url).rstrip("/")
    except (httpx.InvalidURL, UnicodeError):
        pass
    # Not echoed: people put credentials there.
    raise UsageError(f"the daemon's address must look like {DEFAULT_URL}", "server")


def _trust(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        raise UsageError(f"cannot load certificates from {ca_file}: {error.strerror}") from None


def _blocking(
    call: Callable[Concatenate[Link, P], Steps[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(call, assigned=("__name__", "__doc__"))
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        steps, outcome = call(self._link, *arguments, **options), None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            outcome = self._perform(step)

    return method


def _awaitable(
    call: Callable[Concatenate[Link, P], Steps[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(call, assigned=("__name__", "__doc__"))
    async def method(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        steps, outcome = call(self._link, *arguments, **options), None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            outcome = await self._perform(step)

    return method


class Client(_Connection[httpx.Client]):
    """Submits and follows jobs. Threads may share one."""

    _http_type = httpx.Client

    submit = _blocking(calls.submit)
    get = _blocking(calls.get)
    wait = _blocking(calls.wait)
    list = _blocking(calls.list_jobs)
    cancel = _blocking(calls.cancel)
    retry = _blocking(calls.retry)
    delete = _blocking(calls.delete)

    def _perform(self, step: httpx.Request | float) -> Any:
        if not isinstance(step, httpx.Request):
            return time.sleep(step)
        try:
            return self._http.send(step)
        except httpx.RequestError as error:
            return error

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(_Connection[httpx.AsyncClient]):
    """`Client` for asyncio."""

    _http_type = httpx.AsyncClient

    submit = _awaitable(calls.submit)
    get = _awaitable(calls.get)
    wait = _awaitable(calls.wait)
    list = _awaitable(calls.list_jobs)
    cancel = _awaitable(calls.cancel)
    retry = _awaitable(calls.retry)
    delete = _awaitable(calls.delete)

    async def _perform(self, step: httpx.Request | float) -> Any:
        if not isinstance(step, httpx.Request):
            return await asyncio.sleep(step)
        try:
            return await self._http.send(step)
        except httpx.RequestError as error:
            return error

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
