"""Cuts a list of pairs into shards, between documents."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import numpy as np

from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers, Pair
from shardmill_workers.pipeline.plan import Advance

MOST_SHARDS = 100_000
INDEX_BLOCK = 1 << 18
"""The entries of an index to read at a time."""


class Cut(NamedTuple):
    """The start of a document; all but `pair` count within that pair."""

    pair: int
    document: int = 0
    sequence: int = 0
    token: int = 0


class Segment(NamedTuple):
    """Whole documents of one pair."""

    pair: Pair
    documents: range
    sequences: range
    tokens: range


def segments_between(pairs: Sequence[Pair], start: Cut, stop: Cut) -> list[Segment]:
    segments = []
    for number, pair in enumerate(pairs[start.pair : stop.pair + 1], start.pair):
        low = start if number == start.pair else Cut(number)
        high = (
            stop if number == stop.pair else (number, pair.documents, pair.sequences, pair.tokens)
        )
        segments.append(Segment(pair, *map(range, low[1:], high[1:])))
    return [segment for segment in segments if segment.documents]


async def token_starts(pair: Pair, sequences: Integers) -> Integers:
    """Of rising sequence numbers, which may lie far apart."""
    starts, done = np.full(len(sequences), pair.tokens, np.int64), 0
    while done < len(sequences) and (low := int(sequences[done])) < pair.sequences:
        high = min(low + INDEX_BLOCK, pair.sequences)
        stop = int(np.searchsorted(sequences, high, "right"))
        starts[done:stop] = (await pair.read_starts(low, high))[sequences[done:stop] - low]
        done = stop
    return starts


async def _document_blocks(pair: Pair) -> AsyncIterator[tuple[int, Integers, Integers]]:
    """A block's first document; each one's first sequence and token, then the last one's end."""
    for first in range(0, pair.documents, INDEX_BLOCK):
        sequences = await pair.read_boundaries(first, min(first + INDEX_BLOCK, pair.documents))
        yield first, sequences, await token_starts(pair, sequences)


async def find_cuts(most_tokens: int, pairs: Sequence[Pair], advance: Advance) -> list[list[int]]:
    """Where each shard but the first starts, as `Cut`s. A larger document is a shard by itself."""
    cuts: list[list[int]] = []
    opened = 0  # the token at which the last shard starts, counted from the start of this pair
    for number, pair in enumerate(pairs):
        if pair.tokens - opened > most_tokens:
            async for first, sequences, tokens in _document_blocks(pair):
                while True:
                    # The first document that ends past the limit, and does not open the shard.
                    at = max(
                        int(np.searchsorted(tokens[1:], opened + most_tokens, "right")),
                        int(np.searchsorted(tokens, opened, "right")),
                    )
                    if at >= len(tokens) - 1:
                        break
                    opened = int(tokens[at])
                    cuts.append([number, first + at, int(sequences[at]), opened])
                    if len(cuts) >= MOST_SHARDS:
                        raise ShardmillError(
                            f"that makes over {MOST_SHARDS:,} shards; give a larger --shard-size"
                        )
        opened -= pair.tokens
        advance(1)
    return cuts
