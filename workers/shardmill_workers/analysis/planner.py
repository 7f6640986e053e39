"""Plans an analysis, and runs its phases: count, map, reduce."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from shardmill_workers import storage
from shardmill_workers.analysis import manifest
from shardmill_workers.analysis.mapping import (
    Mapped,
    Pass,
    Settings,
    make_rarity_table,
    measure_range,
)
from shardmill_workers.analysis.metrics import (
    BUILT_IN,
    FREQUENCIES,
    PER_SAMPLE,
    RARITY,
    SEQLEN,
    SEQLEN_RARITY,
    MetricType,
    plugin_version,
)
from shardmill_workers.analysis.parts import Part
from shardmill_workers.analysis.reducing import Reduction, Step, reduce_metric
from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.analysis.samples import IndexedSamples, Samples
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.formats.indexed import open_dataset
from shardmill_workers.pipeline.plan import Destination, Phase, Plan, Run, Task, fingerprint
from shardmill_workers.storage import FileInfo, locations

DEFAULT_BATCH_SIZE = 1024

# One index of 12 bytes a sample, and four files of at least one.
_LEAST_BYTES_A_SAMPLE = 16


@dataclass(frozen=True, kw_only=True)
class AnalysisPlan(Plan):
    folder: str
    settings: Settings
    types: dict[str, MetricType]
    custom: tuple[str, ...]
    description: dict[str, Any]
    """What the record says of the dataset and of how its samples are numbered."""

    def forecast(self) -> dict[str, Any]:
        return {"destination": self.folder, **self.description}

    async def execute(self, run: Run) -> dict[str, Any]:
        metrics = await self._reduce(run, await self._map(run))
        for name, metric in metrics.items():
            if metric["type"] == PER_SAMPLE and metric["min"] == metric["max"]:
                hint = "; if they are padded, pass --pad-id" if name == SEQLEN else ""
                run.warn(
                    f"{name} is constant: it is {metric['min']:,} for all {metric['count']:,} "
                    f"samples, so it cannot order a curriculum{hint}"
                )
        found = {**self.description, "pad_id": self.settings.pad_id, "metrics": metrics}
        await storage.write_file(run.staging.path(manifest.FILE_NAME), manifest.FORMAT.dump(found))
        config = manifest.deepspeed_config(self.folder, metrics)
        return {"destination": self.folder, **found, "deepspeed_config": config}

    async def _map(self, run: Run) -> dict[str, list[Part]]:
        built_in = [name for name in self.types if name not in self.custom]
        parts: dict[str, list[Part]] = {}
        seqlen_weight = 0
        if RARITY in built_in or SEQLEN_RARITY in built_in:
            counting = Pass(self.settings, run.staging, (FREQUENCIES,))
            counted = await self._run_pass(run, "count", counting)
            parts[FREQUENCIES] = [task["parts"][FREQUENCIES] for task in counted]
            tasks = [Task("rarities", 1, counted)]
            (seqlen_weight,) = await run.phase(
                Phase("rarities", "tasks", make_rarity_table, counting, tasks)
            )
        remaining = tuple(name for name in built_in if name not in parts)
        measuring = Pass(self.settings, run.staging, remaining, self.custom, seqlen_weight)
        mapped = await self._run_pass(run, "map", measuring)
        return parts | {
            name: [task["parts"][name] for task in mapped] for name in mapped[0]["parts"]
        }

    async def _run_pass(self, run: Run, name: str, job: Pass) -> list[Mapped]:
        samples = self.settings.samples
        count = samples.task_count()
        edges = (number * samples.count // count for number in range(count + 1))
        tasks = [Task(str(start), stop - start, (start, stop)) for start, stop in pairwise(edges)]
        return await run.phase(Phase(name, "samples", measure_range, job, tasks))

    async def _reduce(self, run: Run, parts: dict[str, list[Part]]) -> dict[str, dict[str, Any]]:
        count = self.settings.samples.count
        tasks = []
        for name, kind in self.types.items():
            steps: tuple[Step, ...] = ("by_value", "by_sample")
            if kind != PER_SAMPLE:
                steps = ("sum",) if name in self.custom else ("sum_counts",)
            size = count if kind == PER_SAMPLE else 1
            tasks += [Task(f"{name}.{s}", size, Reduction(name, s, parts[name])) for s in steps]
        results = await run.phase(Phase("reduce", "values", reduce_metric, run.staging, tasks))
        metrics: dict[str, dict[str, Any]] = {
            name: {"type": kind} for name, kind in self.types.items()
        }
        for task, summary in zip(tasks, results, strict=True):
            metrics[task.payload.metric].update(summary)
        for name, kind in self.types.items():
            metrics[name]["files"] = {
                r: manifest.file_prefix(name, r) for r in manifest.ROLES[kind]
            }
        return metrics


async def plan_analysis(
    request: AnalyzeRequest, loan: str | None = None, batch_size: int = DEFAULT_BATCH_SIZE
) -> AnalysisPlan:
    dataset = await open_dataset(request.source)
    _require_apart(dataset.files, request.destination)
    if not dataset.tokens:
        raise ShardmillError(f"{dataset.location} is empty: it has no tokens to analyze")
    count = dataset.count_windows(request.seq_len) if request.seq_len else dataset.sequences
    description = {
        "dataset": {
            "name": locations.name(dataset.location),
            "fingerprint": await dataset.fingerprint(),
            "sequences": dataset.sequences,
            "tokens": dataset.tokens,
        },
        "samples": {
            "numbering": "windows" if request.seq_len else "sequences",
            "seq_len": request.seq_len,
            "count": count,
        },
    }
    samples = IndexedSamples(count, dataset, request.seq_len)
    return await plan_for_samples(request, samples, description, dataset.files, loan, batch_size)


async def plan_for_samples(
    request: AnalyzeRequest,
    samples: Samples,
    description: dict[str, Any],
    files: list[FileInfo],
    loan: str | None,
    batch_size: int,
) -> AnalysisPlan:
    settings = Settings(samples, request.pad_id, request.vocab_size, batch_size, loan)
    custom = {name: metric for name in request.metrics if (metric := settings.users_metric(name))}
    types = {n: custom[n].type if n in custom else BUILT_IN[n] for n in request.metrics}
    # A loan's key is new each time: nothing tells whether a caller's objects have changed.
    versions = loan or [plugin_version(metric) for metric in custom.values()]
    options = request.metrics, request.seq_len, request.pad_id, request.vocab_size, versions
    ranked = sum(kind == PER_SAMPLE for kind in types.values())
    if request.overwrite:
        await manifest.refuse_stale_clusters(request.destination)
    return AnalysisPlan(
        destination=Destination(
            request.destination,
            request.overwrite,
            manifest.MARKERS,
            expected_bytes=ranked * samples.count * _LEAST_BYTES_A_SAMPLE,
            writes=manifest.file_names(types),
            replaces=await manifest.earlier_files(request.destination),
        ),
        fingerprint=fingerprint(options, files),
        folder=request.destination,
        settings=settings,
        types=types,
        custom=tuple(custom),
        description=description,
    )


def _require_apart(files: list[FileInfo], destination: str) -> None:
    folder = locations.resolve(destination)
    for file in files:
        # A link to a dataset, which --overwrite would remove, counts as much as its target.
        parent, name = locations.parent(file.location), locations.name(file.location)
        places = locations.resolve(file.location), locations.join(locations.resolve(parent), name)
        if any(locations.is_within(place, folder) for place in places):
            raise UsageError(
                f"{destination} holds the dataset's {name}; choose a folder of its own",
                "destination",
            )
