"""Standard output carries results alone. Messages go to standard error."""

import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from shardmill._printable import printable_lines
from shardmill.jobs.job_view import INVALID_REQUEST, describe_error, plain
from shardmill_workers.errors import ShardmillError, StorageError

ShowResult = Callable[[dict[str, Any]], None]

FAILED = 1
WRONG_CALL = 2
INTERRUPTED = 128 + signal.SIGINT


def tell(message: str) -> None:
    """A log that has lost its terminal or its disk must not stop a job."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(printable_lines(message, "  "), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(plain(value)))


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(printable_lines(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def printing_safely() -> Iterator[None]:
    """Escape control characters in all that is printed, and print any file name."""
    if sys.stdout is None:
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_unicode = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_unicode else "backslashreplace")
    stream: Any = _PrintableStream(sys.stdout)
    with redirect_stdout(stream):
        yield
    sys.stdout.flush()


def exit_status(error: Mapping[str, Any]) -> int:
    return WRONG_CALL if error["type"] == INVALID_REQUEST else FAILED


def _figures(result: Mapping[str, Any]) -> Iterator[str]:
    for name, value in result.items():
        if isinstance(value, dict):
            yield from (f"{name} {figure}" for figure in _figures(value))
        elif value is not None:
            yield f"{name}: {value}"


def _show_dry_run(result: dict[str, Any]) -> None:
    figures = {k: value for k, value in result.items() if k not in ("dry_run", "stats")}
    for verb, key in (("remove", "removes"), ("write", "writes")):
        for location in figures.pop(key):
            print(f"would {verb} {location}")
    print(*_figures(figures), "Dry run: nothing was changed.", sep="\n")


def conclude(job: Mapping[str, Any], show: ShowResult | None, as_json: bool) -> int:
    """Print a job that has ended, and return the exit status that stands for it."""
    with printing_safely():
        if as_json:
            print_json(job)
        elif show is not None and job["result"] is not None:
            (_show_dry_run if job["result"].get("dry_run") else show)(job["result"])
    if job["error"]:
        tell(f"error: {job['error']['detail']}")
        return exit_status(job["error"])
    if job["state"] == "cancelled" and job["id"]:
        tell(f"error: job {job['id']} was cancelled")
    return 0 if job["state"] == "succeeded" else FAILED


@contextmanager
def reporting_errors(as_json: bool = False) -> Iterator[None]:
    """Turn an expected failure into a message and an exit status."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        raise  # as in `| head`; typer ends quietly
    except (ShardmillError, OSError) as error:
        expected = error if isinstance(error, ShardmillError) else StorageError(str(error))
        described = describe_error(expected)
        tell(f"error: {described['detail']}")
        try:
            with printing_safely():
                if as_json:
                    print_json({"error": described})
        except OSError:  # standard output is at fault, and Python would try it again on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(exit_status(described))
