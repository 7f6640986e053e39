"""Curricula: a schedule of difficulty over the output of `shardmill analyze`."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from shardmill.loader._errors import SettingsError, whole_number
from shardmill.loader._open_files import OpenFiles, first_at_least
from shardmill.loader._shuffle import Numbers, digest
from shardmill.loader._stages import Stages
from shardmill_workers import storage
from shardmill_workers.analysis import manifest
from shardmill_workers.analysis.metrics import PER_SAMPLE
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.formats.indexed import Pair, open_pair
from shardmill_workers.storage import locations

# Saved states rely on these two.
_STAIRS = 128
_SAMPLED_IDS = 64

_log = logging.getLogger("shardmill.loader")


@dataclass(frozen=True)
class Curriculum:
    """Admits a dataset's windows from the easiest on, by a `metric` of the folder `analysis`.

    `schedule` maps a number of samples drawn from that dataset to the highest difficulty
    admitted from then on, as in `{0: 5, 1_000_000: 100}`. Between its points the difficulty
    rises evenly. `by` says whether a difficulty is a percentile or a value of the metric.
    """

    analysis: str | os.PathLike[str]
    metric: str
    schedule: Mapping[int, float]
    _: KW_ONLY
    by: Literal["percentile", "value"] = "percentile"

    def __post_init__(self) -> None:
        if self.by not in ("percentile", "value"):
            raise SettingsError(f"by must be 'percentile' or 'value', not {self.by!r}", "by")
        _points(self)


def _points(curriculum: Curriculum) -> list[tuple[int, Fraction]]:
    schedule: Any = curriculum.schedule
    if not isinstance(schedule, Mapping) or not 1 <= len(schedule) <= _STAIRS:
        raise SettingsError(
            f"schedule must map from 1 to {_STAIRS} counts of samples to difficulties, "
            "as in {0: 5, 1_000_000: 100}"
        )
    points = []
    for samples, level in schedule.items():
        if not isinstance(level, Real) or not math.isfinite(level):
            raise SettingsError(f"a difficulty must be a number, not {level!r}")
        if curriculum.by == "percentile" and not 0 <= float(level) <= 100:
            raise SettingsError(f"a percentile is from 0 to 100, not {level}; or pass by='value'")
        exact = Fraction(int(level) if isinstance(level, Integral) else str(float(level)))
        points.append((whole_number("a schedule's count of samples", samples, 0), exact))
    points.sort()
    if any(later < earlier for (_, earlier), (_, later) in pairwise(points)):
        raise SettingsError("the difficulty in a schedule can rise or stay, but not fall")
    return points


def _stairs(points: list[tuple[int, Fraction]]) -> dict[int, Fraction]:
    """Each stair is as high as the slope is where it begins, so none is above the schedule."""
    stairs = {0: points[0][1]}
    for (start, low), (stop, high) in pairwise(points):
        count = _STAIRS // (len(points) - 1)
        for stair in range(1, count + 1):
            at = start + (stop - start) * stair // count
            stairs[at] = low + (high - low) * Fraction(at - start, stop - start)
    return stairs


@dataclass(frozen=True)
class Analysis:
    """What the loader needs of one metric's files."""

    folder: str
    fingerprint: str
    dataset_name: str
    windows: int
    values: Pair
    ids: Pair


async def open_analysis(curriculum: Curriculum, seq_len: int) -> Analysis:
    folder = locations.normalize(os.fspath(curriculum.analysis), "analysis")
    file = await storage.stat(locations.join(folder, manifest.FILE_NAME))
    if file is None:
        raise StorageError(f"{folder} has no {manifest.FILE_NAME}; shardmill analyze writes one")
    found: Any = await manifest.FORMAT.read(file)
    try:
        dataset, samples = found["dataset"], found["samples"]
        known = dataset["fingerprint"], dataset["name"], samples["count"]
        numbering, length = samples["numbering"], samples["seq_len"]
        ranked = [name for name, metric in found["metrics"].items() if metric["type"] == PER_SAMPLE]
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{file.location} is damaged ({error!r}); analyze again") from None
    if (numbering, length) != ("windows", seq_len):
        raise SettingsError(
            f"{folder} numbers {numbering}{f' of {length} tokens' if length else ''}, and the "
            f"loader windows of {seq_len}; run shardmill analyze with --seq-len {seq_len}"
        )
    if curriculum.metric not in ranked:
        raise SettingsError(
            f"{folder} does not rank samples by {curriculum.metric!r}; "
            f"it has {', '.join(ranked) or 'no metric with one value a sample'}"
        )
    values, ids = [
        await open_pair(
            locations.join(folder, manifest.file_prefix(curriculum.metric, r)), "deepspeed"
        )
        for r in (manifest.INDEX_TO_METRIC, manifest.INDEX_TO_SAMPLE)
    ]
    if ids.tokens != known[2] or ids.sequences != values.tokens:
        raise DamagedFileError(
            f"{ids.data.location} is not the file that {file.location} describes"
        )
    return Analysis(folder, *known, values, ids)


class Ranking:
    """A dataset's windows from the easiest to the hardest, and when each is admitted."""

    def __init__(self, curriculum: Curriculum, analysis: Analysis, files: OpenFiles) -> None:
        self._analysis, self._files = analysis, files
        ids, values = analysis.ids, analysis.values
        self._ids, self._index, self._values = files.add([ids.data, ids.index, values.data])
        stairs = _stairs(_points(curriculum))
        starts: dict[int, int] = {}
        for start, pool in zip(stairs, self._pools(curriculum, list(stairs.values())), strict=True):
            starts.setdefault(pool, start)
        if list(starts) != sorted(starts) or not 0 < min(starts) <= max(starts) <= ids.tokens:
            raise DamagedFileError(f"{ids.index.location} is damaged; analyze again")
        self._check_end(curriculum, max(stairs.values()), max(starts))
        self.stages = Stages(list(starts.values()), list(starts))
        sampled = self.windows(np.arange(_SAMPLED_IDS) * ids.tokens // _SAMPLED_IDS)
        self.identity = digest(list(starts.items()), sampled.tolist())

    def windows(self, places: Numbers) -> Numbers:
        ids = self._analysis.ids
        windows = self._files.read_numbers(self._ids, places * ids.width, ids.dtype)
        if ((windows < 0) | (windows >= ids.tokens)).any():
            raise DamagedFileError(
                f"{ids.data.location} names a window that does not exist; analyze again"
            )
        return windows

    def _check_end(self, curriculum: Curriculum, level: Fraction, pool: int) -> None:
        """A schedule in the wrong unit would train on a sliver of the data for ever."""
        values, windows = self._analysis.values, self._analysis.windows
        ends = np.array([0, values.tokens - 1]) * values.width
        least, most = self._files.read_numbers(self._values, ends, values.dtype).tolist()
        end = f"{curriculum.by} {float(level):g} of {curriculum.metric}"
        if curriculum.by == "value" and level < least:
            raise SettingsError(
                f"the schedule ends at {end}, which admits nothing: "
                f"its values are from {least:,} to {most:,}"
            )
        if pool < windows:
            _log.warning(
                "The curriculum ends at %s, so it only ever draws %d of %d windows; %s admits all",
                *(end, pool, windows, most if curriculum.by == "value" else 100),
            )

    def _pools(self, curriculum: Curriculum, levels: list[Fraction]) -> list[int]:
        """How many windows each level admits: equally hard ones together, and never none."""
        ids, values = self._analysis.ids, self._analysis.values

        def first_place(_: Numbers, rows: Numbers) -> Numbers:
            at = ids.layout.offset_at(0) + 8 * np.minimum(rows, ids.sequences - 1)
            offsets = self._files.read_numbers(self._index, at, "<i8")
            return np.where(rows < ids.sequences, offsets // ids.width, ids.tokens)

        def value(_: Numbers, rows: Numbers) -> Numbers:
            return self._files.read_numbers(self._values, rows * values.width, values.dtype)

        if curriculum.by == "percentile":
            look_up, targets = first_place, [math.ceil(x * ids.tokens / 100) for x in levels]
        else:
            most = (1 << 63) - 1
            look_up, targets = value, [max(-most, min(math.floor(x) + 1, most)) for x in levels]
        rows = first_at_least(look_up, np.array(targets), np.full(len(levels), ids.sequences))
        pools: list[int] = first_place(rows, np.maximum(rows, 1)).tolist()
        return pools
