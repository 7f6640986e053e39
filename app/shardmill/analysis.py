"""Index a dataset by difficulty from Python, with metrics of your own."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from shardmill._blocking import run_blocking
from shardmill._jobs import make_request
from shardmill_workers import storage
from shardmill_workers.analysis.direct import DirectRequest, MapStyleRequest
from shardmill_workers.analysis.lending import Loan, lend
from shardmill_workers.analysis.metrics import Metric
from shardmill_workers.analysis.planner import DEFAULT_BATCH_SIZE
from shardmill_workers.analysis.request import DEFAULT_METRICS, is_metric_name
from shardmill_workers.engines.base import Engine
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.engines.process import ProcessEngine
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.runner import JobControl, run_job
from shardmill_workers.storage import locations

__all__ = ["Metric", "analyze"]

_AnyMetric = str | Metric | Callable[[Any], Any]


def analyze(
    dataset: Any,
    destination: str | os.PathLike[str],
    metrics: Iterable[_AnyMetric] | _AnyMetric = DEFAULT_METRICS,
    *,
    seq_len: int | None = None,
    pad_id: int | None = None,
    vocab_size: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    tokens_key: str | int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Do what `shardmill analyze` does, and return its result or raise `ShardmillError`.

    `dataset` is the prefix of an indexed dataset, or any object with `len` and indexing.
    Each of `metrics` is a name, a `Metric`, or a function that gives one integer a sample.
    A function gets up to `batch_size` samples at once: those of an indexed dataset as an int64
    matrix, others joined by `collate_fn`. `tokens_key` tells the built-in metrics where the
    tokens are in a dict or a tuple. With `workers=1`, all runs in this process.
    """
    names, own = _sort_metrics(metrics)
    indexed = isinstance(dataset, str | os.PathLike)
    for field, value in (("batch_size", batch_size), ("workers", workers)):
        if value is not None and value < 1:
            raise UsageError(f"{field} must be at least 1", field)
    if indexed and (collate_fn or tokens_key is not None):
        raise UsageError("collate_fn and tokens_key are for map-style datasets, not indexed ones")
    if not indexed and seq_len is not None:
        raise UsageError("seq_len cuts an indexed dataset; a map-style one has its own samples")
    if not indexed and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError("dataset must be a prefix, or an object with len() and indexing")
    control = JobControl()
    with ExitStack() as stack:
        loan: Any = None
        if own or not indexed:
            loan = stack.enter_context(lend(Loan(own, dataset, collate_fn, tokens_key)))
        fields = {
            "source": dataset if indexed else type(dataset).__name__,
            "destination": destination,
            "metrics": names,
            "seq_len": seq_len,
            "pad_id": pad_id,
            "vocab_size": vocab_size,
            "overwrite": overwrite,
            "dry_run": dry_run,
            "loan": loan,
            "batch_size": batch_size,
        }
        request = make_request(DirectRequest if indexed else MapStyleRequest, fields)
        storage.forget_stores()  # so that credentials come from the environment as it is now
        result = run_blocking(_run(request, workers, control))
    for warning in control.warnings:
        warnings.warn(warning, stacklevel=2)
    return result


def _sort_metrics(
    metrics: Iterable[_AnyMetric] | _AnyMetric,
) -> tuple[tuple[str, ...], dict[str, Metric]]:
    """All the names, and the caller's own metrics."""
    single = isinstance(metrics, str) or not isinstance(metrics, Iterable)
    entries: Any = [metrics] if single else metrics
    names: list[str] = []
    own: dict[str, Metric] = {}
    for entry in entries:
        if isinstance(entry, str):
            names += (name.strip() for name in entry.split(","))
            continue
        if not isinstance(entry, Metric):
            entry = Metric(getattr(entry, "__name__", ""), entry)
        if not is_metric_name(entry.name):
            raise UsageError(
                f"{entry.name!r} cannot name a metric's files; pass Metric(name, function), "
                "with letters, digits, '_' and '-' in the name",
                "metrics",
            )
        names.append(entry.name)
        own[entry.name] = entry
    for name in own:
        if names.count(name) > 1:
            raise UsageError(f"two metrics are named {name}", "metrics")
    return tuple(names), own


async def _run(request: DirectRequest, workers: int | None, control: JobControl) -> dict[str, Any]:
    async with _choose_engine(request, workers) as engine:
        return await run_job(request, engine, control)


def _choose_engine(request: DirectRequest, workers: int | None) -> Engine:
    """Lent objects reach workers only by a fork, which CUDA and blob clients do not survive."""
    if workers == 1:
        return InlineEngine()
    if request.loan is None:
        return ProcessEngine(workers)
    torch = sys.modules.get("torch")
    uses_blobs = any(locations.is_url(location) for _, location in request.named_locations())
    if uses_blobs or (torch and torch.cuda.is_initialized()):
        return InlineEngine()
    return ProcessEngine(workers, fork=True)
