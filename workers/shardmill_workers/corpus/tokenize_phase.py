"""The second phase: tokenizes the chunks that the scan found, each task into files of its own."""

import asyncio
import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, compress
from typing import Any, NamedTuple, TypedDict

import numpy as np

from shardmill_workers.corpus import sizing
from shardmill_workers.corpus.chunks import Chunk, read_chunk
from shardmill_workers.corpus.reading.bridge import Bridge, pull
from shardmill_workers.corpus.reading.records import ReadOptions
from shardmill_workers.corpus.runs import write_run
from shardmill_workers.corpus.scratch import write_part
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.shuffle import Order
from shardmill_workers.corpus.tokenizing.encoder import Encoder
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel
from shardmill_workers.corpus.tokenizing.shortcuts import DisagreementError
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.errors import StorageError
from shardmill_workers.formats.indexed import Integers
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task


@dataclass(frozen=True)
class TokenizeSettings:
    options: ReadOptions
    tokenizer: TokenizerSpec
    sentences: SentenceModel | None
    order: Order | None
    fast: bool
    folder: str

    @cached_property
    def encoder(self) -> Encoder:
        """Loaded once in each worker, and freed with the phase."""
        return Encoder(self.tokenizer, self.sentences, fast=self.fast)

    @cached_property
    def thread(self) -> Executor:
        """Always the same one, since fastokens keeps a cache of words for each thread."""
        return ThreadPoolExecutor(1)


@dataclass(frozen=True)
class _Work:
    first: int
    """The number of its first document in the corpus."""
    chunks: Sequence[Chunk]


class Tokenized(TypedDict):
    engine: str
    outputs: list[Any]
    """For each key: a `StoredRun` when shuffling, else a `StoredPair`."""


class _Selected(NamedTuple):
    columns: list[list[str]]
    positions: Integers
    size: int


def _select(
    chunk: Chunk, positions: Integers, options: ReadOptions, bridge: Bridge
) -> Iterator[_Selected]:
    """Read as far as the last document that has a place."""
    wanted = np.flatnonzero(positions >= 0)
    if not len(wanted):
        return
    waiting = positions[: wanted[-1] + 1]
    for batch in read_chunk(chunk, options, bridge):
        some, waiting = waiting[: batch.documents], waiting[batch.documents :]
        is_taken = (some >= 0).tolist()
        columns = [list(compress(column, is_taken)) for column in batch.columns]
        yield _Selected(columns, some[some >= 0], batch.size)
        if not len(waiting):
            return
    raise StorageError(f"{chunk.piece.file.location} changed while the job ran; run it again")


def _gathered(selected: Iterable[_Selected], size: int) -> Iterator[_Selected]:
    """Join small batches: an engine is faster while its tables stay in the CPU's cache."""
    for some in sizing.fill(selected, lambda batch: batch.size, size):
        columns, positions, sizes = zip(*some, strict=True)
        joined = [list(chain.from_iterable(texts)) for texts in zip(*columns, strict=True)]
        yield _Selected(joined, np.concatenate(positions), sum(sizes))


def _encoded(
    settings: TokenizeSettings, work: _Work, positions: Integers, advance: Advance, bridge: Bridge
) -> Generator[list[Sequences], None, None]:
    encoder, chance = settings.encoder, random.Random(work.first)
    by_chunk = np.split(
        positions, np.cumsum([chunk.documents for chunk in work.chunks[:-1]], dtype=int)
    )
    selected = chain.from_iterable(
        _select(chunk, own, settings.options, bridge)
        for chunk, own in zip(work.chunks, by_chunk, strict=True)
    )
    for columns, places, size in _gathered(selected, encoder.batch_bytes):
        for texts in columns:
            encoder.check(texts, chance)
        encoded = [encoder.encode(texts, places) for texts in columns]
        advance(size, documents=len(places), tokens=sum(len(found.ids) for found in encoded))
        yield encoded


async def _tokenize(settings: TokenizeSettings, work: _Work, advance: Advance) -> Tokenized:
    order, documents = settings.order, sum(chunk.documents for chunk in work.chunks)
    positions = await order.positions(work.first, documents) if order else np.arange(documents)
    by_key: list[list[Sequences]] = [[] for _ in settings.options.keys]
    batches = pull(partial(_encoded, settings, work, positions, advance), settings.thread)
    async with aclosing(batches):
        async for encoded in batches:
            for held, sequences in zip(by_key, encoded, strict=True):
                held.append(sequences)
    outputs: list[Any] = []
    for key, held in enumerate(by_key):
        location = f"{settings.folder}/{key}-{work.first}"
        sequences = Sequences.joined(held, settings.tokenizer.dtype)
        held.clear()
        if order:
            sequences = await asyncio.to_thread(sequences.in_order)
            outputs.append(await write_run(location, sequences, range(order.taken)))
        else:
            outputs.append(await write_part(location, sequences))
    return Tokenized(engine=settings.encoder.engine_name, outputs=outputs)


async def tokenize_chunks(
    run: Run, chunks: Sequence[Chunk], settings: TokenizeSettings
) -> list[Tokenized]:
    limit = sizing.task_bytes(sum(chunk.size for chunk in chunks))
    tasks, first = [], 0
    for group in sizing.pack(chunks, lambda chunk: chunk.size, limit):
        tasks.append(Task(str(first), sum(chunk.size for chunk in group), _Work(first, group)))
        first += sum(chunk.documents for chunk in group)
    try:
        return await run.phase(Phase("tokenize", "bytes", _tokenize, settings, tasks))
    except DisagreementError as error:
        run.warn(f"{error}, so all was tokenized again without a shortcut")
    settings = replace(settings, fast=False, folder=f"{settings.folder}-again")
    return await run.phase(Phase("tokenize again", "bytes", _tokenize, settings, tasks))
