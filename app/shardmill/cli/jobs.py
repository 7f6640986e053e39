"""`shardmill jobs`."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmill._printable import printable
from shardmill.cli.options import AsJson, CaFile, Quiet, Server, Token
from shardmill.cli.progress import describe_progress, format_duration
from shardmill.cli.signatures import keyword_parameters, with_parameters
from shardmill.cli.terminal import (
    FAILED,
    ShowResult,
    conclude,
    print_json,
    printing_safely,
    reporting_errors,
    tell,
)
from shardmill_workers.storage import locations

if TYPE_CHECKING:
    from shardmill import Client, Job, JobSummary

_LARGEST_PAGE = 500

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, or a unique prefix.")]

command = typer.Typer(help="List, follow and change a daemon's jobs.", no_args_is_help=True)


def _connect(*, server: Server = None, token: Token = None, ca_file: CaFile = None) -> "Client":
    from shardmill.client.clients import Client

    return Client(server, token, ca_file=ca_file)


def _subcommand(name: str) -> Callable[[Callable[..., None]], None]:
    """Register a function that takes a client and then its own flags."""

    def register(action: Callable[..., None]) -> None:
        connection = keyword_parameters(_connect)

        @with_parameters(keyword_parameters(action) + connection, action.__doc__)
        def run(**flags: Any) -> None:
            address = {parameter.name: flags.pop(parameter.name) for parameter in connection}
            with (
                reporting_errors(flags["as_json"]),
                _connect(**address) as client,
                printing_safely(),
            ):
                action(client, **flags)

        command.command(name)(run)

    return register


def _show_of(kind: str) -> ShowResult:
    """How the kind's own command prints a result. A newer daemon may have kinds that we lack."""
    if kind.isidentifier() and find_spec(f"shardmill.cli.{kind}"):
        own = getattr(import_module(f"shardmill.cli.{kind}"), "command", None)
        return getattr(own, "show", print_json)
    return print_json


def _row(job: "JobSummary") -> list[str]:
    done, total = job.progress.done, job.progress.total
    share = f"{job.progress.phase} {100 * done // total}%" if total and not job.finished else ""
    subject = job.request.get("destination") or job.request.get("source")
    created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S}"
    cells = (job.id, job.kind, job.state, share, created, f"{subject}", _labels(job))
    return list(map(printable, cells))


def _labels(job: "JobSummary") -> str:
    return " ".join(f"{name}={value}" for name, value in job.labels.items())


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_state(job: "Job", as_json: bool) -> None:
    if as_json:
        print_json(job.model_dump(mode="json"))
    else:
        is_stopping = job.cancel_requested and not job.finished
        print(job.id, "cancelling" if is_stopping else job.state)


@_subcommand("list")
def _list(
    client: "Client",
    *,
    state: Annotated[
        list[str] | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Such as convert.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="A label that jobs must have.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="PATH_OR_URL", help="Their source, or a folder above it.")
    ] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="ID", help="The job that queued them.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most jobs to list.")] = 50,
    cursor: Annotated[str | None, typer.Option(help="Where an earlier list ended.")] = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, the newest first."""
    from shardmill.cli.remote import parse_labels

    filters: dict[str, Any] = {"state": state, "kind": kind, "parent": parent}
    filters["labels"] = parse_labels(label or ())
    filters["source"] = None if source is None else locations.normalize(source, "--source")
    jobs: list[JobSummary] = []
    while len(jobs) < limit:
        page = client.list(**filters, limit=min(limit - len(jobs), _LARGEST_PAGE), cursor=cursor)
        jobs += page.jobs
        if (cursor := page.next_cursor) is None:
            break
    if as_json:
        print_json({"jobs": [job.model_dump(mode="json") for job in jobs], "next_cursor": cursor})
        return
    labels = "LABELS" if any(job.labels for job in jobs) else ""
    headings = ["ID", "KIND", "STATE", "PROGRESS", "CREATED", "LOCATION", labels]
    _print_table([headings, *map(_row, jobs)])
    if cursor is not None:
        sys.stdout.flush()
        tell(f"there are more: raise --limit, or go on with --cursor {cursor}")


@_subcommand("show")
def _show(client: "Client", *, job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job as it is now."""
    job = client.get(job_id)
    if as_json:
        print_json(job.model_dump(mode="json"))
        return
    facts: list[tuple[str, object]] = [("id", job.id), ("state", job.state)]
    facts += [(name, value) for name, value in job.request.items() if value is not False]
    facts += [("labels", _labels(job) or None), ("parent", job.parent)]
    facts += [("priority", job.priority or None), ("attempts", job.attempts)]
    facts += [("created", f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}")]
    if job.started_at and job.finished_at:
        facts += [("took", format_duration(job.seconds_running))]
    elif job.started_at:
        figures = describe_progress(job.progress.model_dump())
        facts += [("progress", f"{job.progress.phase}  {figures}")]
    facts += [("warning", warning) for warning in job.warnings]
    facts += [("error", job.error and job.error.detail)]
    _print_table([[name, _as_text(value)] for name, value in facts if value is not None])
    if job.steps:
        rows = [[str(s.step), s.state, s.job or "", printable(s.source)] for s in job.steps]
        print()
        _print_table([["STEP", "STATE", "JOB", "SOURCE"], *rows])
    if job.result is not None:
        print()
        _show_of(job.kind)(job.result)


def _as_text(value: object) -> str:
    return printable(", ".join(map(str, value)) if isinstance(value, list) else str(value))


@_subcommand("wait")
def _wait(
    client: "Client",
    *,
    job_id: JobId,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Follow a job to its end. The exit status is 0 only if it succeeds."""
    from shardmill.cli.remote import follow

    job = follow(client, job_id, quiet, timeout)
    if conclude(job.model_dump(mode="json"), _show_of(job.kind), as_json):
        sys.exit(FAILED)


@_subcommand("cancel")
def _cancel(client: "Client", *, job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job and remove its partial output."""
    _print_state(client.cancel(job_id), as_json)


@_subcommand("retry")
def _retry(client: "Client", *, job_id: JobId, as_json: AsJson = False) -> None:
    """Queue a failed or cancelled job again, under the same id."""
    _print_state(client.retry(job_id), as_json)


@_subcommand("delete")
def _delete(client: "Client", *, job_id: JobId, as_json: AsJson = False) -> None:
    """Forget a finished job. Its output stays."""
    job_id = client.get(job_id).id
    client.delete(job_id)
    if as_json:
        print_json({"id": job_id, "deleted": True})
    else:
        print(job_id, "deleted")
