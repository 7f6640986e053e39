"""One task of tokenizing: some chunks become a part, or a run, of each dataset."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress, groupby
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from shardmill_workers import storage
from shardmill_workers.corpus import sizing
from shardmill_workers.corpus.chunks import Chunk, read_chunk
from shardmill_workers.corpus.holdout import Holdout
from shardmill_workers.corpus.reading.bridge import Bridge, pull
from shardmill_workers.corpus.reading.records import Column, ReadOptions
from shardmill_workers.corpus.scratch import ScratchFile, write_part
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.shuffle import Order
from shardmill_workers.corpus.sorted_runs import write_run
from shardmill_workers.corpus.tokenizing import lingering
from shardmill_workers.corpus.tokenizing.encoder import Encoder
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.formats.indexed import Integers, as_bytes
from shardmill_workers.pipeline.plan import Advance
from shardmill_workers.storage import FileInfo

_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class TokenizeSettings:
    options: ReadOptions
    tokenizer: TokenizerSpec
    sentences: SentenceModel | None
    holdout: Holdout
    fast: bool
    folder: str
    order: Order | None = None

    @cached_property
    def engine(self) -> "_Engine":
        """Loaded once in each worker. It lingers after the phase, unless a shuffle needs room."""
        key = repr((self.folder, self.tokenizer, self.sentences, self.fast))
        engine: _Engine = lingering.take(key) or _Engine(self.tokenizer, self.sentences, self.fast)
        if self.order is None:
            weakref.finalize(self, lingering.keep, key, engine).atexit = False
        return engine


class _Engine:
    def __init__(self, spec: TokenizerSpec, sentences: SentenceModel | None, fast: bool) -> None:
        self._make = partial(Encoder, spec, sentences, fast=fast)
        self.thread = ThreadPoolExecutor(1)
        """Always the same one, since fastokens keeps a cache of words for each thread."""

    @cached_property
    def encoder(self) -> Encoder:
        return self._make()


class Tokens(NamedTuple):
    """Some records, tokenized."""

    by_key: list[Sequences]
    positions: Integers
    sides: Integers
    """For each of `positions`, as `Holdout` numbers them."""

    @classmethod
    def joined(cls, parts: Sequence["Tokens"], settings: TokenizeSettings) -> "Tokens":
        dtype, keys = settings.tokenizer.dtype, range(len(settings.options.keys))
        by_key = [Sequences.joined([part.by_key[key] for part in parts], dtype) for key in keys]
        nothing = np.empty(0, np.int64)
        positions = np.concatenate([nothing, *(part.positions for part in parts)])
        return cls(by_key, positions, np.concatenate([nothing, *(part.sides for part in parts)]))

    def pack(self) -> bytes:
        """Without `positions`, which count up from 0."""
        arrays = [self.sides, *chain.from_iterable(self.by_key)]
        return msgspec.msgpack.encode([(array.dtype.str, as_bytes(array)) for array in arrays])

    @classmethod
    def unpack(cls, data: memoryview, positions: Integers) -> "Tokens":
        packed = msgspec.msgpack.decode(data, type=list[tuple[str, memoryview]])
        sides, *arrays = (np.frombuffer(values, dtype) for dtype, values in packed)
        triples = zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True)
        by_key = [Sequences(ids, sizes, positions[own]) for ids, sizes, own in triples]
        return cls(by_key, positions, sides)


@dataclass(frozen=True)
class Work:
    first: int
    """The number of its first document in the corpus."""
    chunks: Sequence[Chunk]
    ahead: Mapping[FileInfo, ScratchFile]
    """The packed `Tokens` of those of its spools that were tokenized during the scan."""


class Tokenized(TypedDict):
    engine: str | None
    outputs: list[Any]
    """For each side, for each key: a `SortedRun` when shuffling, else a `ScratchPair`."""
    empty: list[int]
    """In the same order, the texts that gave no token."""


class Selected(NamedTuple):
    columns: list[Column]
    positions: Integers
    size: int


def _select(
    chunk: Chunk, positions: Integers, options: ReadOptions, bridge: Bridge
) -> Iterator[Selected]:
    """Read as far as the last document that has a place."""
    wanted = np.flatnonzero(positions >= 0)
    if not len(wanted):
        return
    waiting = positions[: wanted[-1] + 1]
    for batch in read_chunk(chunk, options, bridge):
        some, waiting = waiting[: batch.documents], waiting[batch.documents :]
        is_taken = (some >= 0).tolist()
        columns = [list(compress(column, is_taken)) for column in batch.columns]
        yield Selected(columns, some[some >= 0], batch.size)
        if not len(waiting):
            return
    raise StorageError(f"{chunk.piece.file.location} changed while the job ran; run it again")


def encoded(
    settings: TokenizeSettings, selected: Iterable[Selected], advance: Advance, seed: int = 0
) -> Generator[list[Tokens], None, None]:
    """Yield at intervals, since each costs a turn of the event loop, where a cancel is seen."""
    encoder, holdout = settings.engine.encoder, settings.holdout
    encoder.begin_task(seed)
    done, due = [], time.monotonic() + _STEP_SECONDS
    for some in sizing.fill(selected, lambda batch: batch.size, encoder.batch_bytes):
        by_batch, places, sizes = zip(*some, strict=True)
        columns = [list(chain.from_iterable(texts)) for texts in zip(*by_batch, strict=True)]
        positions = np.concatenate(places)
        by_key = encoder.encode(columns, positions)
        sides = np.zeros(len(positions), np.int64)
        if holdout.names:
            sides[:] = list(map(holdout.side_of, zip(*columns, strict=True)))
        advance(sum(sizes), documents=len(positions), tokens=sum(len(s.ids) for s in by_key))
        done.append(Tokens(by_key, positions, sides))
        if time.monotonic() > due:
            yield done
            done, due = [], time.monotonic() + _STEP_SECONDS
    yield done


async def _tokens_of(
    settings: TokenizeSettings, work: Work, advance: Advance
) -> AsyncGenerator[list[Tokens], None]:
    order, counts = settings.order, [chunk.documents for chunk in work.chunks]
    places = await order.positions(work.first, sum(counts)) if order else np.arange(sum(counts))
    placed = zip(work.chunks, np.split(places, np.cumsum(counts[:-1], dtype=int)), strict=True)

    def read(
        some: list[tuple[Chunk, Integers]], bridge: Bridge
    ) -> Generator[list[Tokens], None, None]:
        selected = (_select(chunk, own, settings.options, bridge) for chunk, own in some)
        return encoded(settings, chain.from_iterable(selected), advance, work.first)

    for stored, group in groupby(placed, lambda pair: work.ahead.get(pair[0].piece.file)):
        some = list(group)
        if stored:
            ((chunk, own),) = some
            tokens = Tokens.unpack(await storage.read(FileInfo(**stored)), own)
            advance(chunk.size, documents=len(own), tokens=sum(len(s.ids) for s in tokens.by_key))
            yield [tokens]
        else:
            async with aclosing(pull(partial(read, some), settings.engine.thread)) as batches:
                async for batch in batches:
                    yield batch


async def tokenize(settings: TokenizeSettings, work: Work, advance: Advance) -> Tokenized:
    try:
        async with aclosing(_tokens_of(settings, work, advance)) as batches:
            tokens = Tokens.joined([one async for some in batches for one in some], settings)
    except MemoryError:
        raise ShardmillError(
            f"memory ran out in tokenizing task {name_of(work)}; use fewer --workers"
        ) from None
    is_used = any(chunk.piece.file not in work.ahead for chunk in work.chunks)
    engine = settings.engine.encoder.engine_name if is_used else None
    result = Tokenized(engine=engine, outputs=[], empty=[])
    for side in range(1 + len(settings.holdout.names)):
        positions = tokens.positions[tokens.sides == side]
        for whole in tokens.by_key:
            sequences = whole.chosen(positions) if settings.holdout.names else whole
            location = f"{settings.folder}/{len(result['outputs'])}-{work.first}"
            with_text = np.count_nonzero(
                np.diff(sequences.positions[sequences.sizes > 0], prepend=-1)
            )
            result["empty"].append(len(positions) - int(with_text))
            if order := settings.order:
                sequences = await asyncio.to_thread(sequences.in_order)
                result["outputs"].append(await write_run(location, sequences, range(order.taken)))
            else:
                result["outputs"].append(await write_part(location, sequences))
    return result


def name_of(work: Work) -> str:
    """The message about a lost worker gives this, so it names the likely cause."""
    notes = [note for chunk in work.chunks for note in chunk.long_records]
    return f"{work.first} ({notes[0]})" if notes else str(work.first)
