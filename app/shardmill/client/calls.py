"""The methods of both clients, written once."""

import dataclasses
import json
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from shardmill.client.connection import Connection
from shardmill.jobs.models import Job, JobPage, JobSummary, State
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import JobRequest

_POLL_SECONDS = 25.0  # below the idle time-out of common proxies


async def submit(
    self: Connection[Any],
    request: JobRequest | Mapping[str, Any] | str | None = None,
    /,
    *,
    idempotency_key: str | None = None,
    **fields: Any,
) -> Job:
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
    response = await self._call("POST", "/v1/jobs", content=content, headers=headers)
    return self._parse(response, Job)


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


async def get(self: Connection[Any], job: JobSummary | str, /) -> Job:
    """Return a job as it is now."""
    return self._parse(await self._call("GET", _path(job)), Job)


async def wait(
    self: Connection[Any],
    job: JobSummary | str,
    /,
    timeout: float | None = None,
    *,
    on_progress: Callable[[Job], object] | None = None,
) -> Job:
    """Return a job once it has ended, in whichever state; raise `TimeoutError` after `timeout`.

    `on_progress` is called with the job whenever it changes. The wait outlasts a restart of the
    daemon that takes less than the client's `retry_seconds`.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    headers: dict[str, str] = {}
    hold = 0.0  # the first answer comes at once, which shows that there is a daemon
    while True:
        response = await self._call(
            "GET", _path(job), hold, deadline, params={"wait": f"{hold:.3f}"}, headers=headers
        )
        if response.status_code != 304:
            job = current = self._parse(response, Job)  # a prefix may soon fit another job too
            if on_progress is not None:
                on_progress(current)
                headers = {"If-None-Match": response.headers.get("ETag", "")}
            if current.finished:
                return current
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"job {current.id} is still {current.state} after {timeout:g} s")
        hold = min(left, _POLL_SECONDS)


async def list_jobs(
    self: Connection[Any],
    /,
    *,
    state: State | Sequence[State] | None = None,
    kind: str | Sequence[str] | None = None,
    labels: Mapping[str, str | None] | None = None,
    source: str | os.PathLike[str] | None = None,
    parent: JobSummary | str | None = None,
    limit: int = 50,
    cursor: str | None = None,
) -> JobPage:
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
    return self._parse(await self._call("GET", "/v1/jobs", params=params), JobPage)


async def cancel(self: Connection[Any], job: JobSummary | str, /) -> Job:
    """Stop a job and remove its partial output."""
    return self._parse(await self._call("POST", f"{_path(job)}/cancel"), Job)


async def retry(self: Connection[Any], job: JobSummary | str, /) -> Job:
    """Queue a failed or cancelled job again, under the same id."""
    response = await self._call("POST", f"{_path(job)}/retry", repeatable=False)
    return self._parse(response, Job)


async def delete(self: Connection[Any], job: JobSummary | str, /) -> None:
    """Forget a finished job. Its output stays."""
    await self._call("DELETE", _path(job), repeatable=False)


def _path(job: JobSummary | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    return "/v1/jobs/" + quote(os.fsencode(job_id), safe="").replace(".", "%2E")
