"""The built-in metrics, each computed over whole blocks of tokens."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill_workers.analysis.request import LARGEST_VOCABULARY
from shardmill_workers.analysis.samples import Block
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers

Floats = NDArray[np.float64]

# numpy widens tokens to 8 bytes before it indexes with them; these keep that in the cache.
_SUM_TOKENS = 1 << 16
_COUNT_TOKENS = 1 << 17


class TokenCounter:
    def __init__(self, pad_id: int | None, vocab_size: int | None) -> None:
        self._pad_id, self._vocab_size = pad_id, vocab_size
        self._limit = vocab_size or LARGEST_VOCABULARY
        self._counts = np.zeros(0, np.int64)

    def add(self, block: Block) -> None:
        tokens = block.tokens
        if not self._in_range(tokens):
            tokens = tokens if self._pad_id is None else tokens[tokens != self._pad_id]
            if not self._in_range(tokens):
                raise self._out_of_range(block)
        step = max(_COUNT_TOKENS, len(self._counts))
        for start in range(0, len(tokens), step):
            counts = np.bincount(tokens[start : start + step].astype(np.intp))
            self._counts = add_padded(self._counts, counts)

    def counts(self) -> Integers:
        if self._pad_id is not None and 0 <= self._pad_id < len(self._counts):
            self._counts[self._pad_id] = 0
        length = self._vocab_size or np.flatnonzero(self._counts).max(initial=0) + 1
        return add_padded(np.zeros(length, np.int64), self._counts[:length])

    def _in_range(self, tokens: Integers) -> bool:
        possible = np.iinfo(tokens.dtype)
        return bool(
            (possible.min == 0 or tokens.min(initial=0) == 0)
            and (possible.max < self._limit or tokens.max(initial=0) < self._limit)
        )

    def _out_of_range(self, block: Block) -> ShardmillError:
        wrong = (block.tokens < 0) | (block.tokens >= self._limit)
        at = int(
            (wrong if self._pad_id is None else wrong & (block.tokens != self._pad_id)).argmax()
        )
        sample = block.first + int(block.edges.searchsorted(at, "right")) - 1
        remedy = "raise --vocab-size, or " if self._vocab_size and block.tokens[at] > 0 else ""
        return ShardmillError(
            f"sample {sample:,} has the token {block.tokens[at]:,}, outside 0 to "
            f"{self._limit - 1:,}; {remedy}pass it as --pad-id if it is padding"
        )


def add_padded(first: Integers, second: Integers) -> NDArray[np.int64]:
    """The sum of two tables of any lengths. May reuse the memory of either."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    total = longer.astype(np.int64, copy=False)
    total[: len(shorter)] += shorter.astype(np.int64, copy=False)
    return total


def add_lengths(totals: NDArray[np.int64], block: Block, pad_id: int | None) -> None:
    """Add to `totals`, which has an entry for each sample of the block."""
    totals += np.diff(block.edges)
    if pad_id is not None:
        _add_sums(totals, block, lambda tokens: -(tokens == pad_id).view(np.int8))


def add_rarities(totals: Floats, block: Block, table: Floats, pad_id: int | None) -> None:
    def look_up(tokens: Integers) -> Floats:
        ids = tokens.astype(np.intp)
        if pad_id is not None and pad_id < 0:
            ids[ids < 0] = len(table)
        # Counting showed that only padding lies beyond the table, whose last entry is zero.
        return table.take(ids, mode="clip")

    _add_sums(totals, block, look_up)


def _add_sums(
    totals: NDArray[Any], block: Block, of_tokens: Callable[[Integers], NDArray[Any]]
) -> None:
    for piece in block.pieces(_SUM_TOKENS):
        # `reduceat` has no empty sum.
        filled = np.flatnonzero(piece.edges[1:] > piece.edges[:-1])
        sums = np.add.reduceat(of_tokens(piece.tokens), piece.edges[filled], dtype=totals.dtype)
        totals[piece.first - block.first + filled] += sums


def rarity_table(counts: Integers, pad_id: int | None, seq_length: int) -> tuple[Floats, int]:
    """Each token's `-ln p`, then a zero; and the weight of `seqlen` in `seqlen_vocab_rarity`."""
    raised = np.maximum(counts, 1)
    table = np.append(-np.log(raised / raised.sum()), 0.0)
    # DeepSpeed's recipe, with its logarithm: `log10` rounds otherwise at powers of ten.
    most = seq_length * float(table.max())
    weight = 10 ** (math.ceil(math.log(most, 10)) + 1) if most > 0 else 10
    if pad_id is not None and 0 <= pad_id < len(table):
        table[pad_id] = 0.0
    return table, weight
