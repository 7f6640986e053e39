"""The datasets that a job writes: their names, and the last phase, which joins their parts."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os import fsencode
from typing import Any

import msgspec
import numpy as np

from shardmill_workers import storage
from shardmill_workers.corpus import joining, shards
from shardmill_workers.corpus.replacing import earlier_files
from shardmill_workers.corpus.shards import Cut, Segment
from shardmill_workers.errors import ShardmillError, UsageError
from shardmill_workers.formats.indexed import (
    MANIFEST_SUFFIX,
    SUFFIXES,
    IndexLayout,
    ListedShard,
    Pair,
    manifest_bytes,
)
from shardmill_workers.formats.indexed.provenance import RECORD_SUFFIX, Provenance
from shardmill_workers.pipeline.areas import matches
from shardmill_workers.pipeline.plan import Destination, Phase, Run, Task
from shardmill_workers.storage import FileInfo, locations

MOST_SOURCES_RECORDED = 100

_SHARD_NUMBER = "-" + "[0-9]" * 5
_LONGEST_NAME_BYTES = 255


@dataclass(frozen=True)
class DatasetOutput:
    folder: str
    records: Mapping[str, Provenance]
    """For each dataset's name, without any suffix: its record, as yet without files."""
    dtype: str
    shard_bytes: int | None

    @property
    def names(self) -> list[str]:
        return list(self.records)

    async def destination(
        self, sources: Iterable[FileInfo], *, overwrite: bool, expected_bytes: int = 0
    ) -> Destination:
        """A dataset owns its names as one pair and as shards, so neither outlives the other."""
        if max(len(fsencode(name + MANIFEST_SUFFIX)) for name in self.names) > _LONGEST_NAME_BYTES:
            raise UsageError("the output prefix makes too long a file name", "destination")
        replaces: list[str] = []
        for name, record in self.records.items():
            replaces += await earlier_files(locations.join(self.folder, name), record.job)
        earlier = (
            name.removesuffix(RECORD_SUFFIX) for name in replaces if name.endswith(RECORD_SUFFIX)
        )
        stems = [glob.escape(name) for name in dict.fromkeys(earlier)]
        pairs = [stem + number for stem in stems for number in ("", _SHARD_NUMBER)]
        markers = (*(f"{pair}.idx" for pair in pairs), *(stem + MANIFEST_SUFFIX for stem in stems))
        owns = (*(f"{p}.bin" for p in pairs), *(stem + RECORD_SUFFIX for stem in stems), *markers)
        endings = (MANIFEST_SUFFIX,) if self.shard_bytes else (".bin", ".idx")
        writes = tuple(name + end for name in self.names for end in (*endings, RECORD_SUFFIX))
        folder, doomed = locations.resolve(self.folder), dict.fromkeys(replaces)
        for file in (
            file for file in sources if file.location.endswith((*SUFFIXES, RECORD_SUFFIX))
        ):
            for location in (file.location, locations.resolve(file.location)):
                name = locations.name(location)
                is_doomed = name in doomed or (self.shard_bytes and matches(name, owns))
                if is_doomed and locations.resolve(locations.parent(location)) == folder:
                    raise ShardmillError(
                        f"{file.location} is both a source and a part of the output; "
                        "choose another prefix, or leave it out of the sources"
                    )
        return Destination(
            self.folder, overwrite, markers, owns, (), expected_bytes, writes, tuple(doomed)
        )

    async def write(self, run: Run, parts: Mapping[str, Sequence[Pair]]) -> list[dict[str, Any]]:
        """Join each dataset's parts, and describe the datasets."""
        planned: list[tuple[ListedShard, list[Segment]]] = []
        written: dict[str, list[ListedShard]] = {}
        for (name, pairs), cuts in zip(parts.items(), await self._cuts(run, parts), strict=True):
            written[name] = []
            for number, (start, stop) in enumerate(pairwise([Cut(0), *cuts, Cut(len(pairs))])):
                segments = shards.segments_between(pairs, start, stop)
                shard = ListedShard(
                    f"{name}-{number:05}" if self.shard_bytes else name,
                    sequences=sum(len(segment.sequences) for segment in segments),
                    documents=sum(len(segment.documents) for segment in segments),
                    tokens=sum(len(segment.tokens) for segment in segments),
                )
                written[name].append(shard)
                planned.append((shard, segments))
        if self.shard_bytes:
            shard_names = (shard.name for listed in written.values() for shard in listed)
            await run.announce([name + end for name in shard_names for end in (".bin", ".idx")])
        await joining.write_pairs(run, planned, self.dtype)
        for name, listed in written.items():
            await self._write_records(run, name, listed)
        return [self._describe(name, listed) for name, listed in written.items()]

    async def _write_records(self, run: Run, name: str, listed: list[ListedShard]) -> None:
        files = {}
        for shard in listed:
            ending, layout = (
                shard.name[len(name) :],
                IndexLayout(0, shard.sequences, shard.documents + 1),
            )
            files[f"{ending}.bin"] = shard.tokens * np.dtype(self.dtype).itemsize
            files[f"{ending}.idx"] = layout.file_size
        if self.shard_bytes:
            manifest = manifest_bytes(self.dtype, listed)
            files[MANIFEST_SUFFIX] = len(manifest)
            await storage.write_file(run.staging.path(name + MANIFEST_SUFFIX), manifest)
        record = msgspec.structs.replace(self.records[name], files=files)
        await storage.write_file(run.staging.path(name + RECORD_SUFFIX), record.to_bytes())

    async def _cuts(self, run: Run, parts: Mapping[str, Sequence[Pair]]) -> list[list[Cut]]:
        if self.shard_bytes is None:
            return [[] for _ in parts]
        most_tokens = self.shard_bytes // np.dtype(self.dtype).itemsize
        tasks = [Task(name, len(pairs), pairs) for name, pairs in parts.items()]
        found = await run.phase(Phase("cut shards", "files", shards.find_cuts, most_tokens, tasks))
        return [[Cut(*cut) for cut in cuts] for cuts in found]

    def _describe(self, name: str, listed: list[ListedShard]) -> dict[str, Any]:
        return {
            "prefix": locations.join(self.folder, name),
            "dtype": self.dtype,
            "documents": sum(shard.documents for shard in listed),
            "sequences": sum(shard.sequences for shard in listed),
            "tokens": sum(shard.tokens for shard in listed),
            "shards": len(listed) if self.shard_bytes else None,
        }
