"""The SDK's calls, written once and without I/O.

Each is a generator that yields what it needs done (send a request, or sleep) and is sent the
outcome. `Client` and `AsyncClient` differ only in how they do those two things.
"""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from shardmill.client.errors import APIError, DaemonUnreachableError
from shardmill.jobs.models import Job, JobPage, JobSummary, Problem, State
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import JobRequest

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Steps: TypeAlias = Generator[httpx.Request | float, Any, T]

_POLL_SECONDS = 25.0  # below the idle time-out of common proxies
_PASSING = (429, 502, 503, 504)


@dataclasses.dataclass
class Link:
    """What calls need to know of their daemon."""

    http: httpx.Client | httpx.AsyncClient
    url: str
    timeout: float
    retry_seconds: float
    has_answered: bool = False


def submit(
    link: Link,
    request: JobRequest | Mapping[str, Any] | str | None = None,
    /,
    *,
    idempotency_key: str | None = None,
    **fields: Any,
) -> Steps[Job]:
    """Queue a job: `submit("convert", source=..., destination=..., labels={"run": "a"})`.

    `request` is a kind, a request object or a mapping; `fields` are added to it. Relative paths
    start from the daemon's working folder.
    """
    if isinstance(request, JobRequest):
        request = _chosen_fields(request)
    body = {**({"kind": request} if isinstance(request, str) else request or {}), **fields}
    # With a key, a submission whose answer was lost can be sent again.
    key = idempotency_key or uuid.uuid4().hex
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise UsageError("an idempotency key must be printable ASCII, with no space at its ends")
    headers = {"Content-Type": "application/json", "Idempotency-Key": key}
    try:
        content = json.dumps(body, default=_as_json, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UsageError(
            "a daemon takes only names that are valid UTF-8; rename the file"
        ) from None
    response = yield from _call(link, "POST", "/v1/jobs", content=content, headers=headers)
    return _parse(link, response, Job)


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        return value.tolist()
    raise TypeError(f"a job's field cannot hold a {type(value).__name__}")


def _chosen_fields(request: JobRequest) -> dict[str, Any]:
    """Without the defaults, so that an older daemon is not sent options that it lacks."""
    defaults = {field.name: field.default for field in dataclasses.fields(request)}
    values = vars(request).items()
    return {name: value for name, value in values if name == "kind" or value != defaults[name]}


def get(link: Link, job: JobSummary | str, /) -> Steps[Job]:
    """Return a job as it is now."""
    return _parse(link, (yield from _call(link, "GET", _path(job))), Job)


def wait(
    link: Link,
    job: JobSummary | str,
    /,
    timeout: float | None = None,
    *,
    on_progress: Callable[[Job], object] | None = None,
) -> Steps[Job]:
    """Return a job once it has ended, in whichever state; raise `TimeoutError` after `timeout`.

    `on_progress` is called with the job whenever it changes. The wait outlasts a restart of the
    daemon that takes less than the client's `retry_seconds`.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    headers: dict[str, str] = {}
    hold = 0.0  # the first answer comes at once, which shows that there is a daemon
    while True:
        response = yield from _call(
            link, "GET", _path(job), hold, deadline, params={"wait": f"{hold:.3f}"}, headers=headers
        )
        if response.status_code != 304:
            job = current = _parse(link, response, Job)  # a prefix may soon fit another job too
            if on_progress is not None:
                on_progress(current)
                headers = {"If-None-Match": response.headers.get("ETag", "")}
            if current.finished:
                return current
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"job {current.id} is still {current.state} after {timeout:g} s")
        hold = min(left, _POLL_SECONDS)


def list_jobs(
    link: Link,
    /,
    *,
    state: State | Sequence[State] | None = None,
    kind: str | Sequence[str] | None = None,
    labels: Mapping[str, str | None] | None = None,
    source: str | os.PathLike[str] | None = None,
    parent: JobSummary | str | None = None,
    limit: int = 50,
    cursor: str | None = None,
) -> Steps[JobPage]:
    """Return a page of jobs, the newest first. Its `next_cursor` gives the next one.

    A job must have all of `labels`, in which None stands for any value, and a source that is
    `source` or lies below it.
    """
    pairs = (labels or {}).items()
    asked: dict[str, Any] = {
        "state": state,
        "kind": kind,
        "label": [name if value is None else f"{name}={value}" for name, value in pairs],
        "source": source and os.fspath(source),
        "parent": parent.id if isinstance(parent, JobSummary) else parent,
        "limit": limit,
        "cursor": cursor,
    }
    params = {name: value for name, value in asked.items() if value is not None}
    return _parse(link, (yield from _call(link, "GET", "/v1/jobs", params=params)), JobPage)


def cancel(link: Link, job: JobSummary | str, /) -> Steps[Job]:
    """Stop a job and remove its partial output."""
    return _parse(link, (yield from _call(link, "POST", f"{_path(job)}/cancel")), Job)


def retry(link: Link, job: JobSummary | str, /) -> Steps[Job]:
    """Queue a failed or cancelled job again, under the same id."""
    response = yield from _call(link, "POST", f"{_path(job)}/retry", repeatable=False)
    return _parse(link, response, Job)


def delete(link: Link, job: JobSummary | str, /) -> Steps[None]:
    """Forget a finished job. Its output stays."""
    yield from _call(link, "DELETE", _path(job), repeatable=False)


def _path(job: JobSummary | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    return "/v1/jobs/" + quote(os.fsencode(job_id), safe="").replace(".", "%2E")


def _call(
    link: Link,
    method: str,
    path: str,
    hold: float = 0.0,
    deadline: float = float("inf"),
    *,
    repeatable: bool = True,
    **options: Any,
) -> Steps[httpx.Response]:
    """Send a request until it gets a lasting answer. The daemon may `hold` it for that long.

    tenacity would itself send and sleep, which `Client` and `AsyncClient` do in different ways.
    """
    timeout = httpx.Timeout(link.timeout, read=link.timeout + hold, pool=None)
    request = link.http.build_request(method, link.url + path, timeout=timeout, **options)
    give_up, backoff = None, 0.1
    while True:
        outcome: httpx.Response | httpx.RequestError = yield request
        failure: Exception
        if isinstance(outcome, httpx.Response):
            link.has_answered = True
            if outcome.is_success or outcome.status_code == 304:
                return outcome
            failure, may_pass = _refusal(link, outcome), outcome.status_code in _PASSING
            asked = outcome.headers.get("Retry-After", "")
            pause = max(float(asked) if asked.isdecimal() else 0, backoff)
        else:
            failure = _unreachable(link, outcome)
            # A daemon that never answered is more likely a wrong address than a restart.
            may_pass = link.has_answered and (repeatable or isinstance(outcome, httpx.ConnectError))
            pause = backoff
        now = time.monotonic()
        give_up = give_up or now + link.retry_seconds
        if not may_pass or now + pause > give_up:
            raise failure
        if now + pause > deadline:
            raise TimeoutError(f"the time ran out: {failure}") from failure
        yield pause
        backoff = min(backoff * 2, 2.0)


def _unreachable(link: Link, error: httpx.RequestError) -> DaemonUnreachableError:
    cause = str(error) or "no answer in time"
    remedy = (
        "name the certificate's issuer with --ca-file or SHARDMILL_CA_FILE"
        if "CERTIFICATE_VERIFY_FAILED" in cause
        else "check the address, and that `shardmill serve` runs there"
    )
    return DaemonUnreachableError(f"cannot reach the daemon at {link.url}: {cause}; {remedy}")


def _refusal(link: Link, response: httpx.Response) -> APIError:
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:
        return _foreign(link, response)
    errors = {error.field: error.detail for error in problem.errors if error.field}
    remedy = "; give one with --token or SHARDMILL_TOKEN" if response.status_code == 401 else ""
    return APIError(problem.detail + remedy, response.status_code, errors)


def _parse(link: Link, response: httpx.Response, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(response.content)
    except ValidationError:
        raise _foreign(link, response) from None


def _foreign(link: Link, response: httpx.Response) -> APIError:
    return APIError(
        f"{link.url} answered {response.status_code} {response.reason_phrase}, "
        "and not as a shardmill daemon does; check the address",
        response.status_code,
    )
