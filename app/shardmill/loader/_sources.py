"""Opens the datasets that a loader was given, with their weights and curricula."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from shardmill._blocking import run_blocking
from shardmill.loader._curriculum import Analysis, Curriculum, Ranking, open_analysis
from shardmill.loader._errors import SettingsError, whole_number
from shardmill.loader._open_files import OpenFiles
from shardmill.loader._order import MixedSource
from shardmill.loader._shuffle import digest
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, ShardmillError
from shardmill_workers.formats.indexed import StoredDataset, open_dataset, require_one_tokenizer
from shardmill_workers.storage import locations

Location = str | os.PathLike[str]
Data = Location | Mapping[Any, float] | Sequence[Location] | Sequence[tuple[Location, float]]

MOST_SOURCES = 10_000
# Weights become parts of this. It is below 2^31, and thirds, sevenths or per mille divide it.
_PARTS = 1_441_440_000
_OPENED_AT_ONCE = 8


def open_sources(
    data: Data, curriculum: Curriculum | Sequence[Curriculum] | None, seq_len: int, files: OpenFiles
) -> list[MixedSource]:
    """Sorted by content, so that the order in which they were named does not matter."""
    names, weights = _parse(data)
    opened = run_blocking(map_bounded(_open, names, _OPENED_AT_ONCE))
    try:
        require_one_tokenizer([dataset for dataset, _ in opened])
    except ShardmillError as error:
        raise SettingsError(str(error), "data") from None
    try:
        windows = [dataset.count_windows(seq_len) for dataset, _ in opened]
    except ShardmillError as error:
        raise SettingsError(str(error), "seq_len") from None
    rankings: dict[str, Ranking] = {}
    for entry in _curricula(curriculum):
        analysis = run_blocking(open_analysis(entry, seq_len))
        _require_analyzed(analysis, opened, seq_len)
        if analysis.fingerprint in rankings:
            raise SettingsError(f"two curricula rank {analysis.dataset_name}; a dataset takes one")
        rankings[analysis.fingerprint] = Ranking(entry, analysis, files)
    sources, seen = [], Counter[str]()
    for (dataset, fingerprint), count, weight in zip(
        opened, windows, weights or windows, strict=True
    ):
        ranking = rankings.get(fingerprint)
        identity = digest(fingerprint, seen[fingerprint])[:12]
        sources.append(MixedSource(dataset, count, weight, identity, ranking))
        seen[fingerprint] += 1
    return sorted(sources, key=lambda source: source.identity)


def finite_samples(sources: Sequence[MixedSource], epochs: int) -> int:
    """The samples of so many passes, in each of which every window comes once."""
    is_weighted = len(sources) > 1 and any(source.weight != source.windows for source in sources)
    if is_weighted or any(source.ranking for source in sources):
        raise SettingsError(
            "epochs goes with neither weights nor a curriculum, under which windows repeat "
            "before all have come; pass the datasets as a list",
            "epochs",
        )
    windows = sum(source.windows for source in sources)
    return whole_number("epochs", epochs, 1, (1 << 62) // windows) * windows


async def _open(location: str) -> tuple[StoredDataset, str]:
    dataset = await open_dataset(location)
    return dataset, await dataset.fingerprint()


def _parse(data: Any) -> tuple[list[str], list[int] | None]:
    """The locations, and their weights if any were given. A weight of 0 leaves one out."""
    if isinstance(data, str | os.PathLike) or not isinstance(data, Iterable):
        data = [data]
    entries = list(data.items() if isinstance(data, Mapping) else data)
    if not 1 <= len(entries) <= MOST_SOURCES:
        raise SettingsError(f"data must name from 1 to {MOST_SOURCES:,} datasets", "data")
    if not all(isinstance(entry, tuple | list) and len(entry) == 2 for entry in entries):
        return [_location(entry) for entry in entries], None
    for name, weight in entries:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SettingsError(f"the weight of {name} must be 0 or more, not {weight!r}", "data")
    kept = [(_location(name), Fraction(float(weight))) for name, weight in entries if weight]
    if not kept:
        raise SettingsError("every dataset has the weight 0", "data")
    total = sum(weight for _, weight in kept)
    return [name for name, _ in kept], [max(1, round(w * _PARTS / total)) for _, w in kept]


def _location(entry: object) -> str:
    if not isinstance(entry, str | os.PathLike):
        raise SettingsError(
            "data must be a dataset's prefix, a list of prefixes, or a dict of prefixes and "
            f"weights; found {entry!r:.100}",
            "data",
        )
    return locations.normalize(os.fspath(entry), "data")


def _curricula(curriculum: Any) -> list[Curriculum]:
    if curriculum is None:
        return []
    entries = list(curriculum) if isinstance(curriculum, list | tuple) else [curriculum]
    if not all(isinstance(entry, Curriculum) for entry in entries):
        raise SettingsError("curriculum must be a shardmill.loader.Curriculum, or a list of them")
    return entries


def _require_analyzed(
    analysis: Analysis, opened: list[tuple[StoredDataset, str]], seq_len: int
) -> None:
    for dataset, fingerprint in opened:
        if fingerprint == analysis.fingerprint:
            if dataset.count_windows(seq_len) != analysis.windows:
                raise DamagedFileError(f"{analysis.folder} has the wrong number of windows")
            return
    ours = ", ".join(f"{dataset.location} has {found}" for dataset, found in opened[:3])
    raise SettingsError(
        f"{analysis.folder} is the analysis of other data: {analysis.dataset_name}, with the "
        f"fingerprint {analysis.fingerprint}, while {ours}; run shardmill analyze on this data"
    )
