"""The job object that the daemon and embedded commands both print. It imports nothing heavy."""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from shardmill.client.errors import APIError, DaemonUnreachableError
from shardmill_workers import errors
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.pipeline.progress import Progress
from shardmill_workers.pipeline.request import JobRequest

Record = dict[str, Any]
"""A job as the store's columns hold it."""

ACTIVE = ("queued", "running")
MOST_SAMPLES = 120

_TIMES = ("created_at", "started_at", "finished_at")
SUMMARY_COLUMNS = (
    *("id", "kind", "state", "priority", "labels", "parent", "request", "progress"),
    *("warnings", "error", "attempts", "cancel_requested", *_TIMES, "seconds_running"),
)
TRAFFIC_COLUMNS = ("bytes_read", "bytes_written")

ERROR_PREFIX = "urn:shardmill:"
INVALID_REQUEST = ERROR_PREFIX + "invalid-request"
STORAGE_ERROR = ERROR_PREFIX + "storage-error"
_ERROR_NAMES = {
    DaemonUnreachableError: "daemon-unreachable",
    APIError: "refused",
    errors.UsageError: "invalid-request",
    errors.StorageError: "storage-error",
    errors.NotReadyError: "not-ready",
    errors.DamagedFileError: "damaged-file",
    errors.UnsupportedError: "unsupported-input",
    errors.ShardmillError: "job-failed",
}


def plain(value: Any) -> Any:
    """Make strict JSON of a value: no NaN, and no lone surrogates from undecodable file names."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def request_fields(request: JobRequest) -> dict[str, Any]:
    fields = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in dataclasses.asdict(request).items()
    }
    return {"kind": fields.pop("kind"), **fields}


def job_error(name: str, detail: str, field: str | None = None) -> dict[str, Any]:
    title = name.replace("-", " ").capitalize()
    return {"type": ERROR_PREFIX + name, "title": title, "detail": plain(detail), "field": field}


def describe_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, APIError) and error.status in (400, 413, 422):
        error = errors.UsageError(error.detail, next(iter(error.errors), None))
    for kind, name in _ERROR_NAMES.items():
        if isinstance(error, kind):
            return job_error(name, str(error), getattr(error, "field", None))
    # A task's crash carries its whole traceback, which belongs in the log.
    last_line = (str(error).strip().splitlines() or [""])[-1]
    return job_error("internal-error", f"a bug in shardmill ({type(error).__name__}: {last_line})")


def failure(error: BaseException) -> Record:
    """The columns of a failed job. An error may carry findings, as that of `verify` does."""
    findings = getattr(error, "result", None) if isinstance(error, errors.ShardmillError) else None
    return {"state": "failed", "error": describe_error(error), "result": plain(findings)}


def not_started() -> Record:
    """The columns that running a job fills, as they are before it."""
    return {
        "state": "queued",
        "progress": Progress().snapshot(),
        "warnings": [],
        "phases": [],
        "throughput": [],
        "error": None,
        "result": None,
        "cancel_requested": False,
        "started_at": None,
        "finished_at": None,
        "seconds_running": 0.0,
        **dict.fromkeys(TRAFFIC_COLUMNS, 0),
    }


def new_record(job_id: str | None, request: Mapping[str, Any], priority: int) -> Record:
    return {
        "id": job_id,
        "kind": request["kind"],
        "priority": priority,
        "labels": {},
        "parent": None,
        "request": dict(request),
        "attempts": 0,
        "created_at": time.time(),
        **not_started(),
    }


class LiveFields:
    """Reads a running job's columns off its control, and keeps a bounded history of its rate."""

    def __init__(
        self, control: JobControl, started_at: float, samples: Iterable[dict[str, Any]] = ()
    ) -> None:
        """`started_at` is when the job would have started, had it run without a break."""
        self._control = control
        self._started_at = started_at
        self._samples = list(samples)

    def sample(self) -> None:
        elapsed = time.time() - self._started_at
        last = self._samples[-1]["seconds"] if self._samples else 0.0
        if elapsed - last < max(0.2, elapsed / 100):
            return
        if len(self._samples) >= MOST_SAMPLES:
            del self._samples[1::2]
        progress = self._control.progress.snapshot()
        self._samples.append(
            {
                "seconds": round(elapsed, 2),
                "phase": progress["phase"],
                "unit": progress["unit"],
                "rate": round(progress["rate"], 2),
            }
        )

    def read(self) -> Record:
        return {
            "progress": self._control.progress.snapshot(),
            "warnings": plain(self._control.warnings),
            "phases": list(self._control.phases),
            "throughput": list(self._samples),
            "seconds_running": max(time.time() - self._started_at, 0),
        }


@lru_cache(maxsize=2048)  # every dashboard polls the same page
def _timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def summary(record: Mapping[str, Any]) -> dict[str, Any]:
    """A job as lists show it."""
    job = {name: record[name] for name in SUMMARY_COLUMNS}
    for name in _TIMES:
        job[name] = _timestamp(job[name])
    job["request"] = plain(job["request"])
    job["seconds_running"] = round(job["seconds_running"], 3)
    if job["state"] != "running":
        job["progress"] = {**job["progress"], "rate": 0.0, "eta_seconds": None}
    return job


def document(record: Mapping[str, Any]) -> dict[str, Any]:
    """A whole job."""
    # Of a job that ran once, the result's count is the fuller: it has what no task moved.
    stats = (record["result"] or {}).get("stats", {})
    return {
        **summary(record),
        **{name: max(record[name], stats.get(name, 0)) for name in TRAFFIC_COLUMNS},
        "phases": record["phases"],
        "throughput": record["throughput"],
        "steps": record.get("watch_steps") or [],
        "result": None if record["state"] in ACTIVE else record["result"],
    }
