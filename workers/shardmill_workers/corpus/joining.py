"""The tasks that write one output pair from segments of others, in constant memory."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill_workers import storage
from shardmill_workers.concurrency import read_ahead
from shardmill_workers.corpus import sizing
from shardmill_workers.corpus.shards import INDEX_BLOCK, Segment
from shardmill_workers.formats.indexed import Dialect, IndexWriter, Integers, ListedShard, Pair
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.pipeline.plan import Advance, Staging, Task
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import ByteRange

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

    async def write(self, advance: Advance) -> None:
        if self.offset is None:
            writer = storage.create(self.location, sum(part.length for part in self.ranges))
        else:
            writer = storage.write_at(self.location, self.offset)
        blocks = (
            ByteRange(file, block.start, len(block))
            for file, offset, length in self.ranges
            for block in _blocks(range(offset, offset + length), _COPY_BLOCK_BYTES)
        )
        contents = read_ahead(lambda block: storage.read(*block), blocks, _READS_AHEAD)
        async with writer, aclosing(contents):
            async for content in contents:
                await writer.write(content)
                advance(len(content))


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


Writing = _Copy | _Index


async def write(_shared: None, writing: Writing, advance: Advance) -> None:
    await writing.write(advance)


async def writing_tasks(
    staging: Staging, shard: ListedShard, segments: Sequence[Segment], dtype: str
) -> list[Task[Writing]]:
    """Where the store allows it, several tasks share the `.bin`."""
    data, index = f"{shard.name}.bin", f"{shard.name}.idx"
    tasks: list[Task[Writing]] = [
        Task(
            index,
            shard.sequences * _INDEX_BYTES_A_SEQUENCE,
            _Index(staging.path(index), segments, shard, dtype),
        )
    ]
    ranges = [
        ByteRange(pair.data, block.start * pair.width, len(block) * pair.width)
        for pair, _, _, tokens in segments
        for block in _blocks(tokens, _COPY_TASK_BYTES // pair.width)
    ]
    location, offset = staging.path(data), 0
    groups = sizing.pack(ranges, lambda part: part.length, _COPY_TASK_BYTES)
    is_shared = len(groups) > 1 and storage.traits(location).writes_at_offsets
    for group in groups if is_shared else [ranges]:
        size = sum(part.length for part in group)
        copy = _Copy(location, group, offset if is_shared else None)
        tasks.append(Task(f"{data}@{offset}", size, copy))
        offset += size
    if is_shared:
        await storage.reserve(location, offset)
    return tasks
