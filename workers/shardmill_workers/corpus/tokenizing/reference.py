"""`tokenizers`, which defines the right ids."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers
from shardmill_workers.sizes import KIB

# There is a worker for each CPU already.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_SPIN_US": "0",
}
_TEXTS_AT_ONCE = 256  # an encoding takes about 100 bytes for each token


class Encoded(NamedTuple):
    ids: Integers
    sizes: Integers
    """For each text."""

    def equals(self, other: "Encoded") -> bool:
        return np.array_equal(self.sizes, other.sizes) and np.array_equal(self.ids, other.ids)


@contextmanager
def failing_as(kind: type[ShardmillError], what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is no Exception
        raise kind(f"{what} ({error!s:.200})") from None


class Reference:
    name = "tokenizers"
    batch_bytes = 128 * KIB
    """What it tokenizes in about a tenth of a second."""

    def __init__(self, spec: TokenizerSpec) -> None:
        for variable, value in _ONE_THREAD.items():
            os.environ.setdefault(variable, value)
        self.spec, self.tokenizer = spec, spec.load()
        self.special_ids: list[int] = self.tokenizer.encode("").ids if spec.special_tokens else []
        self.leading = len(self.special_ids)
        """How many of those come before a text."""
        with suppress(Exception):  # it may have no token for a letter
            owners = self.tokenizer.encode("a").sequence_ids
            self.leading = owners.index(0) if self.special_ids else 0

    def rows(self, texts: list[str], *, special_tokens: bool) -> list[list[int]]:
        encode, rows = self.tokenizer.encode_batch_fast, []
        with failing_as(ShardmillError, f"the tokenizer {self.spec.name} fails on this corpus"):
            for at in range(0, len(texts), _TEXTS_AT_ONCE):
                encodings = encode(
                    texts[at : at + _TEXTS_AT_ONCE], add_special_tokens=special_tokens
                )
                rows += [encoding.ids for encoding in encodings]
        return rows

    def encode(self, texts: list[str]) -> Encoded:
        return flattened(self.rows(texts, special_tokens=self.spec.special_tokens))


def flattened(rows: list[list[int]]) -> Encoded:
    sizes = np.fromiter(map(len, rows), np.int64, len(rows))
    return Encoded(np.fromiter(chain.from_iterable(rows), np.uint32, int(sizes.sum())), sizes)


def joined(some: Iterable[Encoded]) -> Encoded:
    parts = list(some) or [flattened([])]
    return parts[0] if len(parts) == 1 else Encoded(*map(np.concatenate, zip(*parts, strict=True)))
