"""Runs a task inside a worker, whichever engine started it."""

import pickle
import time
import traceback
from collections import Counter
from typing import Any

from shardmill_workers.engines.base import OnProgress, Report, TaskCrashedError
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage.scope import storage_scope

_REPORT_SECONDS = 0.05


async def execute(
    phase: tuple[Any, Any], payload: bytes, roots: tuple[str, ...] | None, on_progress: OnProgress
) -> Report | Exception:
    """`phase` is an unpickled `SharedData`. Errors are returned, in a form that pickles."""
    work, shared = phase
    units, reported_at = 0, 0.0
    counters: Counter[str] = Counter()

    def flush() -> None:
        nonlocal units, reported_at
        on_progress(units, dict(counters))
        units, reported_at = 0, time.monotonic()
        counters.clear()

    def advance(more: int, **counted: int) -> None:
        nonlocal units
        units += more
        counters.update(counted)
        if time.monotonic() - reported_at >= _REPORT_SECONDS:
            flush()

    try:
        with storage_scope(roots) as traffic:
            result = await work(shared, pickle.loads(payload), advance)
    except ShardmillError as error:
        return error
    except Exception:
        return TaskCrashedError(traceback.format_exc())
    if counters:
        flush()
    return Report(result, dict(traffic))
