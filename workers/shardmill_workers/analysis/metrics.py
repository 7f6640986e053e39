"""The metrics that exist: the built-in ones, and users' own."""

import inspect
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Literal, get_args

from shardmill_workers.errors import ShardmillError, UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

MetricType = Literal["single_value_per_sample", "accumulate_value_over_samples"]
Arrays = Literal["torch", "numpy"]

PER_SAMPLE: Final = "single_value_per_sample"
ACCUMULATED: Final = "accumulate_value_over_samples"

SEQLEN, FREQUENCIES = "seqlen", "total_vocab_freq"
RARITY, SEQLEN_RARITY = "vocab_rarity", "seqlen_vocab_rarity"
BUILT_IN: dict[str, MetricType] = {
    SEQLEN: PER_SAMPLE,
    FREQUENCIES: ACCUMULATED,
    RARITY: PER_SAMPLE,
    SEQLEN_RARITY: PER_SAMPLE,
}

ENTRY_POINT_GROUP = "shardmill.metrics"


@dataclass(frozen=True)
class Metric:
    """A user's metric: `function(batch)` returns integers, as a numpy array or a torch tensor.

    `type` has DeepSpeed's two values: one integer for each sample of the batch, or an array of
    a fixed shape that is summed over all batches. `arrays` says what the batch is made of.
    """

    name: str
    function: Callable[[Any], Any]
    type: MetricType = PER_SAMPLE
    _: KW_ONLY
    arrays: Arrays = "torch"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"the function of metric {self.name!r} is not callable", "metrics")
        for field, choices in (("type", get_args(MetricType)), ("arrays", get_args(Arrays))):
            if getattr(self, field) not in choices:
                raise UsageError(
                    f"the {field} of metric {self.name!r} must be {' or '.join(choices)}", "metrics"
                )


def load_plugin(name: str) -> Metric:
    entry = _find_plugin(name)
    try:
        loaded = entry.load()
    except Exception as error:
        raise ShardmillError(
            f"the plug-in of metric {name} ({entry.value}) does not load: {error!r}"
        ) from error
    return replace(loaded, name=name) if isinstance(loaded, Metric) else Metric(name, loaded)


def plugin_version(metric: Metric) -> str:
    """Changes with the plug-in's code, so that no job resumes across such a change."""
    entry = _find_plugin(metric.name)
    source = getattr(inspect.getmodule(metric.function), "__file__", None)
    changed = os.stat(source).st_mtime_ns if source and os.path.exists(source) else None
    return f"{entry.value} {entry.dist.version if entry.dist else None} {changed}"


def _find_plugin(name: str) -> "EntryPoint":
    from importlib.metadata import entry_points  # slow, and most jobs have no plug-in

    installed = entry_points(group=ENTRY_POINT_GROUP)
    found = {entry.value: entry for entry in installed if entry.name == name}
    if not found:
        known = ", ".join([*BUILT_IN, *sorted(installed.names - set(BUILT_IN))])
        raise UsageError(
            f"unknown metric {name!r}; use one of {known}, "
            f"or install a package with an entry point in {ENTRY_POINT_GROUP}",
            "metrics",
        )
    if len(found) > 1:
        raise ShardmillError(
            f"several plug-ins define metric {name}: {', '.join(sorted(found))}; keep only one"
        )
    return next(iter(found.values()))
