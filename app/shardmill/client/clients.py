"""`Client` and `AsyncClient`, which differ only in how they send and sleep."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from shardmill.client import calls
from shardmill.client.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    call: Callable[Concatenate[Connection[Any], P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    """`Client` blocks where a call awaits, so the call ends in one step, without an event loop."""

    @functools.wraps(call, assigned=("__name__", "__doc__"))
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            call(self, *arguments, **options).send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        raise AssertionError("a blocking call was suspended")

    return method


class Client(Connection[httpx.Client]):
    """Submits and follows jobs. Threads may share one."""

    _http_type = httpx.Client

    submit = _blocking(calls.submit)
    get = _blocking(calls.get)
    wait = _blocking(calls.wait)
    list = _blocking(calls.list_jobs)
    cancel = _blocking(calls.cancel)
    retry = _blocking(calls.retry)
    delete = _blocking(calls.delete)

    async def _send(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(Connection[httpx.AsyncClient]):
    """`Client` for asyncio."""

    _http_type = httpx.AsyncClient

    submit = calls.submit
    get = calls.get
    wait = calls.wait
    list = calls.list_jobs
    cancel = calls.cancel
    retry = calls.retry
    delete = calls.delete

    async def _send(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
