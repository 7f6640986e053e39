"""The names of an analysis's files, its manifest `analysis.json`, and its DeepSpeed config."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardmill_workers import storage
from shardmill_workers.analysis.metrics import ACCUMULATED, PER_SAMPLE, MetricType
from shardmill_workers.analysis.request import is_metric_name
from shardmill_workers.errors import DamagedFileError, ShardmillError
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations

FILE_NAME = "analysis.json"
FORMAT = VersionedJson("shardmill-analysis", version=1, most_bytes=4 * MIB)

SAMPLE_TO_METRIC = "sample_to_metric"
INDEX_TO_METRIC = "index_to_metric"
INDEX_TO_SAMPLE = "index_to_sample"
PERCENTILE_MERGED = "index_to_sample_percentile_merged"
METRIC_VALUE = "metric_value"
ROLES: dict[MetricType, tuple[str, ...]] = {
    PER_SAMPLE: (SAMPLE_TO_METRIC, INDEX_TO_METRIC, INDEX_TO_SAMPLE, PERCENTILE_MERGED),
    ACCUMULATED: (METRIC_VALUE,),
}
# What TokenLoader and DeepSpeed open first.
MARKERS = (
    FILE_NAME,
    *(f"*/*_{role}.idx" for role in (INDEX_TO_SAMPLE, PERCENTILE_MERGED, METRIC_VALUE)),
)

_PERCENT = 100
_CLUSTERS = "deepspeed.clusters"


def file_prefix(metric: str, role: str) -> str:
    return f"{metric}/{metric}_{role}"


def file_names(types: Mapping[str, MetricType]) -> tuple[str, ...]:
    prefixes = (file_prefix(name, role) for name, kind in types.items() for role in ROLES[kind])
    return *(prefix + suffix for prefix in prefixes for suffix in (".bin", ".idx")), FILE_NAME


async def earlier_files(folder: str) -> tuple[str, ...]:
    """Those of the analysis in a folder; none if its manifest is missing or damaged."""
    with suppress(DamagedFileError, LookupError, TypeError, AttributeError):
        if file := await storage.stat(locations.join(folder, FILE_NAME)):
            metrics = (await FORMAT.read(file))["metrics"].items()
            return file_names({n: found["type"] for n, found in metrics if is_metric_name(n)})
    return ()


async def refuse_stale_clusters(folder: str) -> None:
    """DeepSpeed's sampler takes the clusters that it finds for those of the analysis."""
    clusters = locations.join(folder, _CLUSTERS)
    if (await storage.list_folder(clusters)).files:
        raise ShardmillError(
            f"{clusters} holds a training run's clusters of the earlier analysis, which DeepSpeed "
            "would use with the new one; move it, or choose another destination"
        )


def deepspeed_config(folder: str, metrics: Mapping[str, Any]) -> dict[str, Any] | None:
    """A curriculum on the first metric that varies.

    The others are listed but select nothing: DeepSpeed intersects the selections, and fails
    when no sample is among the easiest by all of them.
    """
    ranked = {name: found for name, found in metrics.items() if found["type"] == PER_SAMPLE}
    if not ranked:
        return None
    leading = max(ranked, key=lambda name: ranked[name]["min"] != ranked[name]["max"])
    entries = {
        name: _curriculum_metric(folder, found, name == leading) for name, found in ranked.items()
    }
    curriculum = {
        "enabled": True,
        "data_cluster_path": locations.join(folder, _CLUSTERS),
        "curriculum_metrics": entries,
    }
    sampling = {"enabled": True, "curriculum_learning": curriculum}
    return {"data_efficiency": {"enabled": True, "seed": 1234, "data_sampling": sampling}}


def _curriculum_metric(folder: str, metric: Mapping[str, Any], selects: bool) -> dict[str, Any]:
    # DeepSpeed's percentile is `samples // 100`, which is none in a smaller dataset.
    by_percentile = metric["count"] >= _PERCENT
    samples = metric["files"][PERCENTILE_MERGED if by_percentile else INDEX_TO_SAMPLE]
    return {
        "index_to_sample_path": locations.join(folder, samples),
        "index_to_metric_path": locations.join(folder, metric["files"][INDEX_TO_METRIC]),
        "difficulty_type": "percentile" if by_percentile else "value",
        "clustering_type": "schedule_based" if selects else "single_cluster",
        "min_difficulty": 5 if by_percentile else metric["percentiles"]["25"],
        "max_difficulty": _PERCENT if by_percentile else metric["max"],
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 10_000, "difficulty_step": 1},
    }
