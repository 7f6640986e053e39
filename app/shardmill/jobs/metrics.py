"""The daemon's Prometheus metrics."""

from collections.abc import Mapping
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from shardmill.jobs.models import State


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "shardmill", "registry": self._registry}
        self._jobs = Gauge("jobs", "Stored jobs, of all daemons.", ["state"], **ours)
        self._database_up = Gauge("database_up", "Whether a job can be stored.", **ours)
        self._finished = Counter("jobs_finished", "Jobs that ended.", ["kind", "state"], **ours)
        self._seconds = Histogram(
            "job_duration_seconds",
            "From a job's first start to its end.",
            ["kind"],
            buckets=(1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600),
            **ours,
        )
        self._bytes = Counter("job_bytes", "Moved by jobs that succeeded.", ["direction"], **ours)
        self.interrupted = Counter("jobs_interrupted", "Jobs taken from a dead daemon.", **ours)
        self.running = Gauge("running_jobs", "Jobs running in this daemon.", **ours)
        self.workers = Gauge("workers", "Tasks that this daemon can run at once.", **ours)
        self.waiting_polls = Gauge("waiting_polls", "Open long polls.", **ours)
        self.waiting_notices = Gauge("waiting_notices", "Not yet taken by a webhook.", **ours)
        self.requests = Counter(
            "http_requests", "Answered requests.", ["method", "route", "status"], **ours
        )
        self.request_seconds = Histogram(
            "http_request_duration_seconds", "Long polls are left out.", ["route"], **ours
        )

    def job_ended(self, record: Mapping[str, Any], seconds: float | None) -> None:
        self._finished.labels(record["kind"], record["state"]).inc()
        if seconds is not None:
            self._seconds.labels(record["kind"]).observe(seconds)
        stats = (record["result"] or {}).get("stats", {})
        for direction in ("read", "written"):
            self._bytes.labels(direction).inc(stats.get(f"bytes_{direction}", 0))

    def render(self, counts: Mapping[str, int] | None) -> bytes:
        """`counts` has the jobs in each state, or is None while the database is away."""
        self._database_up.set(counts is not None)
        if counts is not None:
            for state in get_args(State):
                self._jobs.labels(state).set(counts.get(state, 0))
        return generate_latest(self._registry)
