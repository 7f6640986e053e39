"""Plans `merge`: finds the datasets, checks that they fit together, and joins them."""

import glob
from collections import Counter
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus.output import SUFFIXES, Output
from shardmill_workers.corpus.request import MergeRequest
from shardmill_workers.corpus.sources import REQUESTS_AT_ONCE, expand_glob, is_hidden, some_of
from shardmill_workers.errors import DamagedFileError, StorageError, UnsupportedError
from shardmill_workers.formats.indexed import IndexedDataset, Pair, open_dataset
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.formats.indexed.pair import read_layout
from shardmill_workers.pipeline.plan import Plan, Run, fingerprint
from shardmill_workers.storage import locations


@dataclass(frozen=True, kw_only=True)
class _MergePlan(Plan):
    pairs: tuple[Pair, ...]
    output: Output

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
    files = (await storage.list_folder(source)).files
    if not files and glob.has_magic(source):
        files, folders = await expand_glob(source)
        for folder in folders:
            files += (await storage.list_folder(folder)).files
        for suffix in () if source.endswith(("*", *SUFFIXES)) else SUFFIXES:
            files += (await expand_glob(source + suffix))[0]
    elif not files:
        return [source]  # opening it says what is missing
    names = {file.location for file in files if not is_hidden(locations.name(file.location))}
    if found := [name for name in names if name.endswith(SUFFIXES)]:
        return sorted(found)
    raise StorageError(f"there is no .bin and .idx pair in {source}")


async def _find(sources: tuple[str, ...]) -> list[IndexedDataset]:
    """A shell's `data/*` names each dataset by every one of its files; that counts as once."""
    names = [
        name for some in await map_bounded(_expand, sources, REQUESTS_AT_ONCE) for name in some
    ]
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


def _common_dtype(datasets: list[IndexedDataset]) -> str:
    first = datasets[0]
    if other := next((dataset for dataset in datasets if dataset.dtype != first.dtype), None):
        raise UnsupportedError(
            f"{first.location} holds {first.dtype} and {other.location} {other.dtype}, which "
            "points to different tokenizers; make both with the same one"
        )
    return first.dtype


async def plan_merge(request: MergeRequest) -> Plan:
    datasets = await _find(request.sources)
    pairs = tuple(pair for dataset in datasets for pair in dataset.pairs)
    await map_bounded(_require_whole, pairs, REQUESTS_AT_ONCE)
    dtype = _common_dtype(datasets)
    if not any(pair.sequences for pair in pairs):
        raise DamagedFileError(f"there is no document in {some_of(request.sources)}")
    if request.shard_bytes and dtype not in CODES["megatron"]:
        raise UnsupportedError(f"Megatron has no {dtype}, so leave out --shard-size")
    counts = Counter(pair.index.location for pair in pairs)
    repeated = [location for location, count in counts.items() if count > 1]
    warning = f"named more than once, and merged each time: {some_of(repeated)}"
    name = locations.name(request.destination)
    name = name[:-4] if name[1:].endswith((".bin", ".idx")) else name
    output = Output(locations.parent(request.destination), (name,), dtype, request.shard_bytes)
    files = [file for dataset in datasets for file in dataset.files]
    return _MergePlan(
        destination=await output.destination(
            files,
            overwrite=request.overwrite,
            expected_bytes=sum(pair.data.size + pair.index.size for pair in pairs),
        ),
        fingerprint=fingerprint(("merge", output), files),
        warnings=(warning,) if repeated else (),
        pairs=pairs,
        output=output,
    )
