"""The phase that writes output pairs from segments of others, in constant memory."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardmill_workers import storage
from shardmill_workers.concurrency import read_ahead
from shardmill_workers.corpus.shards import INDEX_BLOCK, Segment
from shardmill_workers.formats.indexed import Dialect, IndexWriter, Integers, ListedShard, Pair
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import ByteRange, Writer
from shardmill_workers.transfer import uploads
from shardmill_workers.transfer.content import overlaps
from shardmill_workers.transfer.uploads import PartWriter, SharedFile, Tag, Target

_COPY_TASK_BYTES = 64 * MIB
_COPY_BLOCK_BYTES = 4 * MIB
_READS_AHEAD = 6
_INDEX_BYTES_A_SEQUENCE = 12


def _blocks(span: range, step: int) -> Iterator[range]:
    return (span[at : at + step] for at in range(0, len(span), step))


@dataclass(frozen=True)
class _Copy:
    location: str
    ranges: Sequence[ByteRange]
    offset: int | None
    """None if this is the whole file."""
    target: Target | None

    def _open(self, tags: list[Tag]) -> Writer:
        if self.offset is None:
            return storage.create(self.location, sum(part.length for part in self.ranges))
        if self.target:
            held_bytes = storage.traits(self.location).writer_bytes
            return PartWriter(self.target, self.offset, tags, held_bytes)
        return storage.write_at(self.location, self.offset)

    async def write(self, advance: Advance) -> list[Tag]:
        tags: list[Tag] = []
        blocks = (
            ByteRange(file, block.start, len(block))
            for file, offset, length in self.ranges
            for block in _blocks(range(offset, offset + length), _COPY_BLOCK_BYTES)
        )
        contents = read_ahead(lambda block: storage.read(*block), blocks, _READS_AHEAD)
        async with self._open(tags) as writer, aclosing(contents):
            async for content in contents:
                await writer.write(content)
                advance(len(content))
        return tags


class _IndexBlock(NamedTuple):
    pair: Pair
    entries: range
    shift: int = 0
    """What turns the pair's sequence numbers into the output's."""


async def _sizes(block: _IndexBlock) -> Integers:
    return np.diff(await block.pair.read_starts(block.entries.start, block.entries.stop))


async def _boundaries(block: _IndexBlock) -> Integers:
    found = await block.pair.read_boundaries(block.entries.start, block.entries.stop)
    return found[1:] + block.shift


def _read_each(
    read: Callable[[_IndexBlock], Awaitable[Integers]], blocks: list[_IndexBlock]
) -> aclosing[AsyncGenerator[Integers, None]]:
    return aclosing(read_ahead(read, blocks, _READS_AHEAD))


@dataclass(frozen=True)
class _Index:
    location: str
    segments: Sequence[Segment]
    shard: ListedShard
    dtype: str

    async def write(self, advance: Advance) -> None:
        sequences: list[_IndexBlock] = []
        documents: list[_IndexBlock] = []
        before = 0
        for pair, own_documents, own_sequences, _ in self.segments:
            shift, before = before - own_sequences.start, before + len(own_sequences)
            sequences += (_IndexBlock(pair, b) for b in _blocks(own_sequences, INDEX_BLOCK))
            documents += (_IndexBlock(pair, b, shift) for b in _blocks(own_documents, INDEX_BLOCK))
        dialect: Dialect = "megatron" if self.dtype in CODES["megatron"] else "deepspeed"
        counts = self.shard.sequences, self.shard.documents
        async with IndexWriter(self.location, self.dtype, dialect, *counts) as index:
            for write in (index.write_sizes, index.write_offsets):
                async with _read_each(_sizes, sequences) as blocks:
                    async for sizes in blocks:
                        await write(sizes)
                        advance(len(sizes) * _INDEX_BYTES_A_SEQUENCE // 2)
            await index.write_boundaries(np.zeros(1, np.int64))
            async with _read_each(_boundaries, documents) as blocks:
                async for boundaries in blocks:
                    await index.write_boundaries(boundaries)


async def _write(_shared: None, writing: _Copy | _Index, advance: Advance) -> list[Tag] | None:
    return await writing.write(advance)


def _copy_tasks(
    file: SharedFile, location: str, segments: Sequence[Segment], step: int, target: Target | None
) -> Iterator[Task[_Copy | _Index]]:
    sources = [
        ByteRange(pair.data, tokens.start * pair.width, len(tokens) * pair.width)
        for pair, _, _, tokens in segments
    ]
    bounds = list(accumulate((source.length for source in sources), initial=0))
    for start in range(0, file.size or 1, step):
        stop = min(start + step, file.size)
        ranges = [
            ByteRange(sources[index].file, sources[index].offset + low, high - low)
            for index, low, high in overlaps(bounds, start, stop)
        ]
        copy = _Copy(location, ranges, start if step < file.size else None, target)
        yield Task(f"{file.name}@{start}", stop - start, copy)


async def write_pairs(
    run: Run, pairs: Sequence[tuple[ListedShard, Sequence[Segment]]], dtype: str
) -> None:
    """Where the store allows it, several tasks share each large `.bin`."""
    staging, width = run.staging, np.dtype(dtype).itemsize
    traits = storage.traits(staging.files)
    files = [SharedFile(f"{shard.name}.bin", shard.tokens * width) for shard, _ in pairs]
    steps = [file.size or 1 for file in files]
    most_unshared = uploads.most_unshared(sum(file.size for file in files), _COPY_TASK_BYTES)
    uploaded = {}
    for number, file in enumerate(files):
        if traits.writes_at_offsets and file.size > _COPY_TASK_BYTES:
            steps[number] = _COPY_TASK_BYTES
            await storage.reserve(staging.path(file.name), file.size)
        elif traits.shares_uploads and file.size > most_unshared:
            steps[number] = file.part_bytes * max(1, _COPY_TASK_BYTES // file.part_bytes)
            uploaded[number] = file

    async def build(suffix: str) -> None:
        targets = await uploads.begin_uploads(run, uploaded, suffix) if uploaded else {}
        tasks: list[Task[_Copy | _Index]] = []
        for number, (file, (shard, segments)) in enumerate(zip(files, pairs, strict=True)):
            index = _Index(staging.path(name := f"{shard.name}.idx"), segments, shard, dtype)
            tasks.append(Task(name, shard.sequences * _INDEX_BYTES_A_SEQUENCE, index))
            location = staging.path(file.name)
            tasks += _copy_tasks(file, location, segments, steps[number], targets.get(number))
        results = await run.phase(Phase(f"write{suffix}", "bytes", _write, None, tasks))
        if targets:
            tags = [tag for result in results for tag in result or ()]
            await uploads.finish_uploads(run, targets, tags, (), suffix)

    await uploads.anew_if_lost(build)
