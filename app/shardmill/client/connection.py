"""A client's way to its daemon: the address, the retries, and the errors that answers become."""

import math
import os
import re
import ssl
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from shardmill.client.errors import APIError, DaemonUnreachableError
from shardmill.jobs.models import Problem
from shardmill_workers.errors import UsageError

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)
Model = TypeVar("Model", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
# Clusters often set HTTP_PROXY, and a proxy cannot reach this machine's loopback.
NO_PROXY = {f"all://{host}": None for host in ("127.0.0.1", "localhost", "[::1]")}
_PASSING = (429, 502, 503, 504)
_BACKOFF = wait_exponential(multiplier=0.1, max=2)


class Connection(ABC, Generic[Http]):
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
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._has_answered = False

    @abstractmethod
    async def _send(self, request: httpx.Request) -> httpx.Response: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    async def _call(
        self,
        method: str,
        path: str,
        hold: float = 0.0,
        deadline: float = math.inf,
        *,
        repeatable: bool = True,
        **options: Any,
    ) -> httpx.Response:
        """Send a request until it gets a lasting answer. The daemon may `hold` it for that long."""
        timeout = httpx.Timeout(self._timeout, read=self._timeout + hold, pool=None)
        request = self._http.build_request(method, self.url + path, timeout=timeout, **options)
        give_up = math.inf

        def may_pass(error: BaseException) -> bool:
            if not isinstance(error, DaemonUnreachableError):
                return isinstance(error, APIError) and error.status in _PASSING
            # A daemon that never answered is more likely a wrong address than a restart.
            was_not_sent = isinstance(error.__cause__, httpx.ConnectError)
            return self._has_answered and (repeatable or was_not_sent)

        def is_too_late(state: RetryCallState) -> bool:
            nonlocal give_up  # from the first failure on, which may end a long hold
            give_up = min(give_up, time.monotonic() + self._retry_seconds)
            if deadline < (then := time.monotonic() + state.upcoming_sleep) <= give_up:
                raise TimeoutError(f"the time ran out: {_failure(state)}") from _failure(state)
            return then > give_up

        retrying = AsyncRetrying(
            sleep=self._sleep,
            retry=retry_if_exception(may_pass),
            wait=lambda state: max(_BACKOFF(state), getattr(_failure(state), "_retry_after", 0)),
            stop=is_too_late,
            reraise=True,
        )
        return await retrying(self._ask, request)

    async def _ask(self, request: httpx.Request) -> httpx.Response:
        try:
            response = await self._send(request)
        except httpx.RequestError as error:
            raise self._unreachable(error) from error
        self._has_answered = True
        if response.is_success or response.status_code == 304:
            return response
        refusal, asked = self._refusal(response), response.headers.get("Retry-After", "")
        refusal._retry_after = float(asked) if asked.isdecimal() else 0
        raise refusal

    def _unreachable(self, error: httpx.RequestError) -> DaemonUnreachableError:
        cause = str(error) or "no answer in time"
        remedy = (
            "name the certificate's issuer with --ca-file or SHARDMILL_CA_FILE"
            if "CERTIFICATE_VERIFY_FAILED" in cause
            else "check the address, and that `shardmill serve` runs there"
        )
        return DaemonUnreachableError(f"cannot reach the daemon at {self.url}: {cause}; {remedy}")

    def _refusal(self, response: httpx.Response) -> APIError:
        try:
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            return self._foreign(response)
        errors = {error.field: error.detail for error in problem.errors if error.field}
        remedy = "; give one with --token or SHARDMILL_TOKEN" if response.status_code == 401 else ""
        return APIError(problem.detail + remedy, response.status_code, errors)

    def _parse(self, response: httpx.Response, model: type[Model]) -> Model:
        try:
            return model.model_validate_json(response.content)
        except ValidationError:
            raise self._foreign(response) from None

    def _foreign(self, response: httpx.Response) -> APIError:
        return APIError(
            f"{self.url} answered {response.status_code} {response.reason_phrase}, "
            "and not as a shardmill daemon does; check the address",
            response.status_code,
        )


def _failure(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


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
