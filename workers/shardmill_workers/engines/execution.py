"""Runs a task inside a worker, whichever engine started it."""

import ctypes
import gc
import os
import pickle
import threading
import time
import traceback
from collections import Counter
from typing import Any

from shardmill_workers.engines.base import OnProgress, Report, TaskCrashedError
from shardmill_workers.errors import ShardmillError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage.scope import storage_scope

_REPORT_SECONDS = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    """Call once in each worker process, before its first task."""
    # There is a worker for each CPU, so no library may start a thread for each CPU in each.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKIO_WORKER_THREADS", "2")
    gc.set_threshold(20_000)  # planners make many objects and few cycles
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # With an arena for each thread, every one of them would keep its own freed buffers.
        mallopt(_M_ARENA_MAX, 1)
        # Buffers are used again: returning each to the kernel would fault all its pages in anew.
        mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def release_memory() -> None:
    """Hand freed buffers back to the kernel."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


async def execute(
    phase: tuple[Any, Any], payload: bytes, roots: tuple[str, ...] | None, on_progress: OnProgress
) -> Report | Exception:
    """`phase` is an unpickled `SharedData`. Errors are returned, in a form that pickles."""
    work, shared = phase
    units, reported_at = 0, 0.0
    counters: Counter[str] = Counter()
    lock = threading.Lock()  # a task may report from several threads

    def flush() -> None:
        nonlocal units, reported_at
        on_progress(units, dict(counters))
        units, reported_at = 0, time.monotonic()
        counters.clear()

    def advance(more: int, **counted: int) -> None:
        nonlocal units
        with lock:
            units += more
            if counted:
                counters.update(counted)
            if time.monotonic() - reported_at >= _REPORT_SECONDS:
                flush()

    try:
        with storage_scope(roots) as traffic:
            result = await work(shared, pickle.loads(payload), advance)
    except ShardmillError as error:
        return error
    except MemoryError:
        return ShardmillError("a worker ran out of memory; use fewer --workers")
    except (Exception, SystemExit):
        return TaskCrashedError(traceback.format_exc())
    if counters or units:
        flush()
    return Report(result, dict(traffic))
