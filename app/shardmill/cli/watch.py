"""`shardmill watch`."""

import inspect
import sys
from typing import Annotated, Any

import typer

from shardmill.cli import convert, options
from shardmill.cli.job_command import run_request
from shardmill.cli.signatures import keyword_parameters, with_parameters
from shardmill.cli.terminal import reporting_errors
from shardmill_workers.errors import UsageError
from shardmill_workers.watch.request import WatchRequest


def _own(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="The folder that the run saves into.")
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The folder to write, as in 'eval/step-{step}'.")
    ],
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="Remove its own outputs but the N newest.")
    ] = None,
    every: Annotated[
        int, typer.Option(metavar="STEPS", help="Convert only the multiples of this.")
    ] = 1,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between looks.")
    ] = WatchRequest.interval,
    on_done: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="Run this for each output, with its folder and step appended."
        ),
    ] = None,
) -> None:
    """Convert each checkpoint of a run once it is whole, until stopped."""


def _parameters() -> list[inspect.Parameter]:
    own = inspect.signature(_own).parameters
    shared = inspect.signature(convert.command).parameters.values()
    return [*own.values(), *(p for p in shared if p.name not in (*own, "tag", "dry_run"))]


@with_parameters(_parameters(), _own.__doc__)
def command(on_done: str | None, **flags: Any) -> None:
    with reporting_errors(flags["as_json"]):
        common = {p.name: flags.pop(p.name) for p in keyword_parameters(run_request)}
        request = WatchRequest(**flags)
        if common["server"] and on_done is not None:
            raise UsageError("--on-done runs here, so not with --server; see serve --webhook")
        if common["server"] or common["detach"] or common["label"]:
            run_request(request, convert.show, **common)
            return
        from shardmill.cli.embedded_watch import watch_here
        from shardmill_workers.engines import create_engine

        options.check_engine(common["engine"], common["ray_address"])
        engine = create_engine(common["engine"], common["workers"], common["ray_address"])
        output = {name: common[name] for name in ("as_json", "quiet")}
        sys.exit(watch_here(request.normalized(), engine, on_done, **output))
