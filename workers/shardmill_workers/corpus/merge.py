"""Plans `merge`: finds the datasets, checks that they fit together, and joins them."""

import glob
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus.listing import (
    REQUESTS_AT_ONCE,
    expand_glob,
    is_hidden,
    may_be_folder,
    refuse_broken,
)
from shardmill_workers.corpus.output import MOST_SOURCES_RECORDED, DatasetOutput
from shardmill_workers.corpus.replacing import refuse_last_part
from shardmill_workers.corpus.request import MergeRequest
from shardmill_workers.errors import DamagedFileError, StorageError, UnsupportedError, name_some
from shardmill_workers.formats.indexed import (
    SUFFIXES,
    Pair,
    StoredDataset,
    open_dataset,
    require_one_tokenizer,
)
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.formats.indexed.pair import read_layout
from shardmill_workers.formats.indexed.provenance import RECORD_SUFFIX, Provenance
from shardmill_workers.pipeline.plan import Plan, Run, fingerprint
from shardmill_workers.storage import locations


@dataclass(frozen=True, kw_only=True)
class _MergePlan(Plan):
    pairs: tuple[Pair, ...]
    output: DatasetOutput

    def forecast(self) -> dict[str, Any]:
        counted = ("documents", "sequences", "tokens")
        counts = {key: sum(getattr(pair, key) for pair in self.pairs) for key in counted}
        return {"dtype": self.output.dtype, **counts, "pairs": len(self.pairs)}

    async def execute(self, run: Run) -> dict[str, Any]:
        (dataset,) = await self.output.write(run, {self.output.names[0]: self.pairs})
        return {**dataset, "pairs": len(self.pairs)}


async def _expand(source: str) -> list[str]:
    """A dataset's name as it is; for a folder or a glob, the files of its datasets."""
    endings = ("", *SUFFIXES) if source != locations.parent(source) else ()
    for ending in endings:
        if await storage.stat(source + ending):
            return [source]
    listings = [await storage.list_folder(source)]
    if not listings[0].files and glob.has_magic(source):
        listings = [matched := await expand_glob(source)]
        refuse_broken(filter(may_be_folder, matched.broken))
        listings += await map_bounded(storage.list_folder, matched.folders, REQUESTS_AT_ONCE)
        for suffix in () if source.endswith(("*", *SUFFIXES)) else SUFFIXES:
            listings.append(await expand_glob(source + suffix))
    elif not listings[0].files and not listings[0].broken:
        return [source]  # opening it says what is missing
    refuse_broken(filter(_is_part, (link for listing in listings for link in listing.broken)))
    if found := {f.location for listing in listings for f in listing.files if _is_part(f.location)}:
        return sorted(found)
    raise StorageError(f"there is no .bin and .idx pair in {source}")


def _is_part(location: str) -> bool:
    return location.endswith(SUFFIXES) and not is_hidden(locations.name(location))


async def _find(sources: tuple[str, ...]) -> list[StoredDataset]:
    """A shell's `data/*` names each dataset by every one of its files; that counts as once."""
    names = [
        name for some in await map_bounded(_expand, sources, REQUESTS_AT_ONCE) for name in some
    ]
    if any(not name.endswith(RECORD_SUFFIX) for name in names):
        names = [name for name in names if not name.endswith(RECORD_SUFFIX)]
    indexed = {name.removesuffix(".idx") for name in names if name.endswith(".idx")}
    names = [name for name in names if not (name.endswith(".bin") and name[:-4] in indexed)]
    datasets = await map_bounded(open_dataset, names, REQUESTS_AT_ONCE)
    named = {dataset.pairs[0].index for dataset in datasets if not dataset.manifest}
    manifests = ({pair.index for pair in d.pairs} for d in datasets if d.manifest)
    listed = {index for shards in manifests if shards <= named for index in shards}
    return [
        dataset
        for name, dataset in zip(names, datasets, strict=True)
        if not (name.endswith((".bin", ".idx")) and dataset.pairs[0].index in listed)
    ]


async def _require_whole(pair: Pair) -> None:
    location = pair.index.location
    if await read_layout(pair.index) != pair.layout:
        raise DamagedFileError(f"{location} is not the shard that its manifest lists")
    if pair.index.size != pair.layout.file_size:
        raise UnsupportedError(f"{location} is multimodal, and a merge would lose its modes")
    first, last = [int((await pair.read_boundaries(at, at))[0]) for at in (0, pair.documents)]
    if (first, last) != (0, pair.sequences):
        raise DamagedFileError(
            f"{location} has {pair.sequences:,} sequences, but its documents hold only those from "
            f"{first:,} to {last:,}; make it again, ending every document"
        )


def _held_out_of(dataset: StoredDataset) -> object:
    return dataset.provenance and dataset.provenance.options.get("held_out_of")


def _refuse_strays(datasets: list[StoredDataset], sources: set[str]) -> None:
    """What a folder or a glob takes along unseen, though it would spoil the training data."""
    is_for_training = not all(map(_held_out_of, datasets))
    found = {dataset.location for dataset in datasets}
    for dataset in (dataset for dataset in datasets if dataset.location not in sources):
        record = dataset.provenance
        if is_for_training and _held_out_of(dataset):
            harm = "was held out, and would go back into the training data"
        elif record and record.job == "merge" and (parts := found.intersection(record.sources)):
            harm = f"is a merge of {name_some(sorted(parts))}, which would be taken twice"
        else:
            continue
        raise UnsupportedError(
            f"{dataset.location} {harm}; leave it out of the sources, or name it by its prefix "
            "to merge it too"
        )


def _common_dtype(datasets: list[StoredDataset]) -> str:
    first = datasets[0]
    if other := next((dataset for dataset in datasets if dataset.dtype != first.dtype), None):
        raise UnsupportedError(
            f"{first.location} holds {first.dtype} and {other.location} {other.dtype}, which "
            "points to different tokenizers; make both with the same one"
        )
    return first.dtype


def _warnings(datasets: list[StoredDataset]) -> Iterator[str]:
    counts = Counter(pair.index.location for dataset in datasets for pair in dataset.pairs)
    if repeated := [location for location, count in counts.items() if count > 1]:
        yield f"named more than once, and merged each time: {name_some(repeated)}"
    made = (d.provenance for d in datasets if d.provenance and d.provenance.job == "preprocess")
    if len({record.options.get("append_eod") for record in made}) > 1:
        yield "only some of the datasets were made with --append-eod"


async def plan_merge(request: MergeRequest) -> Plan:
    datasets = await _find(request.sources)
    pairs = tuple(pair for dataset in datasets for pair in dataset.pairs)
    await map_bounded(_require_whole, pairs, REQUESTS_AT_ONCE)
    tokenizer, dtype = require_one_tokenizer(datasets), _common_dtype(datasets)
    if not any(pair.sequences for pair in pairs):
        raise DamagedFileError(f"there is no document in {name_some(request.sources)}")
    if request.shard_bytes and dtype not in CODES["megatron"]:
        raise UnsupportedError(f"Megatron has no {dtype}, so leave out --shard-size")
    folder, given = locations.parent(request.destination), locations.name(request.destination)
    endings = (end for end in (*SUFFIXES, RECORD_SUFFIX) if given[1:].endswith(end))
    name = given.removesuffix(next(endings, ""))
    ends = {dataset.provenance.eod_id if dataset.provenance else None for dataset in datasets}
    options: dict[str, Any] = {"datasets": len(datasets), "shard_size": request.shard_bytes}
    if all(map(_held_out_of, datasets)):
        options["held_out_of"] = _held_out_of(datasets[0])
    record = Provenance(
        job="merge",
        tokenizer=tokenizer,
        eod_id=ends.pop() if len(ends) == 1 else None,
        sources=[dataset.location for dataset in datasets[:MOST_SOURCES_RECORDED]],
        options=options,
    )
    output = DatasetOutput(folder, {name: record}, dtype, request.shard_bytes)
    files = [file for dataset in datasets for file in dataset.files]
    size = sum(pair.data.size + pair.index.size for pair in pairs)
    destination = await output.destination(files, overwrite=request.overwrite, expected_bytes=size)
    _refuse_strays(datasets, set(request.sources))
    if request.overwrite:
        await refuse_last_part(locations.join(folder, name), name != given, datasets)
    return _MergePlan(
        destination=destination,
        fingerprint=fingerprint(("merge", output), files),
        warnings=tuple(_warnings(datasets)),
        pairs=pairs,
        output=output,
    )
