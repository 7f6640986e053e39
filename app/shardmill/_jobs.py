"""The jobs as Python functions, which need no daemon. Each returns its result, or raises."""

import asyncio
import dataclasses
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from inspect import formatannotation
from typing import Any, TypeVar

import msgspec

from shardmill_workers import storage
from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest
from shardmill_workers.engines import create_engine
from shardmill_workers.engines.base import Engine, TaskCrashedError
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.pipeline.runner import run_job

Location = str | os.PathLike[str]
Result = dict[str, Any]
OnProgress = Callable[[dict[str, Any]], object]
Request = TypeVar("Request", bound=JobRequest)

_REFRESH_SECONDS = 0.1
_RUN_OPTIONS = {"workers": int | None, "engine": str, "ray_address": str | None}


def convert(source: Location, destination: Location, **fields: Any) -> Result:
    """Convert a training checkpoint. `fields` are those of `ConvertRequest`.

    Every job also takes `workers`, `engine`, `ray_address` and `on_progress`.
    """
    return _run(ConvertRequest, fields, source=source, destination=destination)


def inspect(source: Location, **fields: Any) -> Result:
    """Describe a checkpoint or a dataset. `fields` are those of `InspectRequest`."""
    return _run(InspectRequest, {"workers": 1, **fields}, source=source)


def verify(source: Location, converted: Location | None = None, **fields: Any) -> Result:
    """Raise `VerificationError` for damage or differences. `fields` are of `VerifyRequest`."""
    return _run(VerifyRequest, fields, source=source, converted=converted)


def preprocess(
    source: Location | Iterable[Location], destination: Location, **fields: Any
) -> Result:
    """Tokenize text into an indexed dataset. `fields` are those of `PreprocessRequest`."""
    return _run(PreprocessRequest, fields, source=source, destination=destination)


def merge(source: Location | Iterable[Location], destination: Location, **fields: Any) -> Result:
    """Join indexed datasets into one. `fields` are those of `MergeRequest`."""
    return _run(MergeRequest, fields, source=source, destination=destination)


def analyze(source: Location, destination: Location, **fields: Any) -> Result:
    """Index a dataset by difficulty. `fields` are those of `AnalyzeRequest`.

    `shardmill.analysis.analyze` also takes functions and datasets of your own.
    """
    return _run(AnalyzeRequest, fields, source=source, destination=destination)


def _plain(value: Any) -> Any:
    """Paths, numpy's numbers and iterators as the types that requests hold."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    # A set is refused, since its order would change the output from run to run.
    if isinstance(value, set | frozenset | Mapping):
        raise TypeError
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return tuple(map(_plain, value))
    return value


def _checked(name: str, value: Any, expected: Any) -> Any:
    try:
        return msgspec.convert(_plain(value), expected)
    except (msgspec.ValidationError, TypeError):
        raise UsageError(
            f"{name} must be {formatannotation(expected)}, not {value!r:.80}", name
        ) from None


def make_request(request_type: type[Request], fields: Mapping[str, Any]) -> Request:
    """A normalized request. Unchecked, a text such as "false" would switch `overwrite` on."""
    types = {field.name: field.type for field in dataclasses.fields(request_type)}
    for name in fields:
        if name not in types:
            known = ", ".join(field for field in types if field != "kind")
            raise UsageError(f"there is no field {name}; the fields are {known}", name)
    checked = {name: _checked(name, value, types[name]) for name, value in fields.items()}
    return request_type(**checked).normalized()


def _run(request_type: type[JobRequest], fields: dict[str, Any], **arguments: Any) -> Result:
    on_progress = fields.pop("on_progress", None)
    if on_progress is not None and not callable(on_progress):
        raise UsageError("on_progress must be a function", "on_progress")
    options = {n: _checked(n, fields.pop(n), t) for n, t in _RUN_OPTIONS.items() if n in fields}
    request = make_request(request_type, fields | arguments)
    engine, control = create_engine(options.pop("engine", "process"), **options), JobControl()
    storage.forget_stores()  # the workers will read the environment as it is now
    try:
        result = _complete(request, engine, control, on_progress)
    except TaskCrashedError as crash:
        last_line = str(crash).strip().rpartition("\n")[2]
        raise ShardmillError(f"a bug in shardmill ({last_line})") from crash
    except ShardmillError as error:
        for warning in control.warnings:
            error.add_note(f"warning: {warning}")
        raise
    for warning in control.warnings:
        warnings.warn(warning, stacklevel=3)
    return result


def _complete(
    request: JobRequest, engine: Engine, control: JobControl, on_progress: OnProgress | None
) -> Result:
    """Run the job on a thread of its own, while this one waits.

    So the caller keeps its event loop and signal handlers, and is never forked. Whatever is
    raised here, as by Ctrl-C or a handler, stops the job and leaves it resumable.
    """
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def work() -> Result:
        async with engine:
            return await run_job(request, engine, control)

    async def attend() -> Result:
        job = asyncio.create_task(work())
        asyncio.create_task(stop.wait()).add_done_callback(lambda _: job.cancel())
        return await job

    def run() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(attend())

    with ThreadPoolExecutor(1, "shardmill") as thread:
        try:
            outcome = thread.submit(run)
            while wait([outcome], _REFRESH_SECONDS).not_done:
                if on_progress:
                    on_progress(control.progress.snapshot())
        except BaseException:
            control.keep_partial = True
            with suppress(RuntimeError):  # the job has just ended
                loop.call_soon_threadsafe(stop.set)
            raise
    return outcome.result()
