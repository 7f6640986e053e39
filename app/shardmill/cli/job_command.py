"""Makes a command of a function that builds a request, adding the options that all jobs take."""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardmill_workers.engines import create_engine
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.pipeline.runner import JobControl, run_job

ShowResult = Callable[[dict[str, Any]], None]


def _common_options(
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the job as JSON.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Worker processes.")] = None,
) -> None: ...


async def _run(request: JobRequest, workers: int | None, control: JobControl) -> dict[str, Any]:
    async with create_engine("process", workers) as engine:
        return await run_job(request, engine, control)


def job_command(show: ShowResult) -> Callable[[Callable[..., JobRequest]], Callable[..., None]]:
    """`show` prints a result for people; with `--json` the whole job is printed instead."""

    def decorate(build: Callable[..., JobRequest]) -> Callable[..., None]:
        def command(*, as_json: bool, workers: int | None, **flags: Any) -> None:
            control = JobControl()
            try:
                result = asyncio.run(_run(build(**flags), workers, control))
            except ShardmillError as error:
                print(f"error: {error}", file=sys.stderr)
                raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
            for warning in control.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            if as_json:
                print(json.dumps({"result": result, "warnings": control.warnings}))
            else:
                show(result)

        parameters = [
            parameter
            for function in (build, _common_options)
            for parameter in inspect.signature(function).parameters.values()
        ]
        command.__doc__ = build.__doc__
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
