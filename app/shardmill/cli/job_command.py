"""Makes a command of a function that builds a request, adding the options that all jobs take."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardmill.cli import options
from shardmill.cli.embedded import run_embedded
from shardmill.cli.signatures import Command, keyword_parameters, with_parameters
from shardmill.cli.terminal import ShowResult, reporting_errors, tell
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import JobRequest


def run_request(
    request: JobRequest,
    show: ShowResult,
    *,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    workers: options.Workers = None,
    engine: options.EngineName = "process",
    ray_address: options.RayAddress = None,
    server: options.Server = None,
    token: options.Token = None,
    ca_file: options.CaFile = None,
    priority: Annotated[
        int, options.setting("priority", "Higher runs first.", options.DAEMON, metavar="N")
    ] = 0,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="To find the job by.", rich_help_panel=options.DAEMON
        ),
    ] = None,
    detach: Annotated[
        bool,
        typer.Option(
            "--detach", help="Print the job's id, and do not wait.", rich_help_panel=options.DAEMON
        ),
    ] = False,
) -> None:
    output = {"as_json": as_json, "quiet": quiet}
    if server:
        from shardmill.cli.remote import run_remote
        from shardmill.client.clients import Client

        if engine != "process":
            tell("warning: --engine has no effect with --server; the daemon's own applies")
        with Client(server, token, ca_file=ca_file) as client:
            run_remote(
                client,
                request,
                show,
                priority=priority,
                labels=label or (),
                detach=detach,
                **output,
            )
    elif detach or label:
        raise UsageError(f"--{'detach' if detach else 'label'} goes with --server")
    else:
        options.check_engine(engine, ray_address)
        run_embedded(
            request, show, workers=workers, engine=engine, ray_address=ray_address, **output
        )


def job_command(show: ShowResult) -> Callable[[Callable[..., JobRequest]], Command]:
    """`show` prints a result for people; with `--json` the whole job is printed instead."""

    def decorate(build: Callable[..., JobRequest]) -> Command:
        own = inspect.signature(build).parameters

        @with_parameters([*own.values(), *keyword_parameters(run_request)], build.__doc__)
        def command(**flags: Any) -> None:
            with reporting_errors(flags["as_json"]):
                request = build(**{name: flags.pop(name) for name in own})
                run_request(request, show, **flags)

        command.__dict__["show"] = show  # for `shardmill jobs`
        return command

    return decorate
