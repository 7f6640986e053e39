"""Submits a job to a daemon, and follows it."""

import sys
from collections.abc import Sequence
from typing import Any

from shardmill.cli.progress import ProgressDisplay
from shardmill.cli.terminal import ShowResult, conclude, print_json, tell
from shardmill.client.clients import Client
from shardmill.jobs.models import Job
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.pipeline.request import JobRequest


def parse_labels(flags: Sequence[str]) -> dict[str, str | None]:
    """Each is `NAME=VALUE`, or `NAME` alone, which gives None."""
    parts = (flag.partition("=") for flag in flags)
    labels = {name: value if has_value else None for name, has_value, value in parts}
    if len(labels) < len(set(flags)):
        raise UsageError("--label gives one name two values; a job has only one", "labels")
    return labels


def follow(client: Client, job_id: str, quiet: bool, timeout: float | None = None) -> Job:
    told: set[tuple[int, str | None]] = set()
    try:
        with ProgressDisplay(quiet) as display:

            def update(job: Job) -> None:
                display.warn(job.warnings)
                for step in () if quiet else job.steps:
                    if step.state == "converted" and (step.step, step.job) not in told:
                        told.add((step.step, step.job))
                        tell(f"step {step.step} is converted, by job {step.job}")
                if not job.finished and job.progress.phase != "watch":
                    waits = {"phase": "queued", "total": 0} if job.state == "queued" else {}
                    display.show({**job.progress.model_dump(), **waits})

            return client.wait(job_id, timeout, on_progress=update)
    except TimeoutError as error:
        raise ShardmillError(str(error)) from None
    except (KeyboardInterrupt, ConnectionError):
        tell(f"job {job_id} goes on; `shardmill jobs wait` follows it, and `cancel` stops it")
        raise


def run_remote(
    client: Client,
    request: JobRequest,
    show: ShowResult,
    *,
    priority: int,
    labels: Sequence[str],
    detach: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    # Relative paths mean what they do in the user's shell, not in the daemon's folder.
    labelled: dict[str, Any] = {"labels": parse_labels(labels)} if labels else {}
    if None in labelled.get("labels", {}).values():
        raise UsageError("--label takes NAME=VALUE", "labels")
    job = client.submit(request.normalized(), priority=priority, **labelled)
    if not detach:
        if not quiet:
            tell(f"job {job.id} is queued at {client.url}")
        job = follow(client, job.id, quiet)
        sys.exit(conclude(job.model_dump(mode="json"), show, as_json))
    if as_json:
        print_json(job.model_dump(mode="json"))
    else:
        print(job.id)
