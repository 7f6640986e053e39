"""`tokenizers`, which defines the right ids, and a faster engine that is held to them."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer, models

from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec, decode_fields
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers

# There is a worker for each CPU already.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_SPIN_US": "0",
}
_AWKWARD = (
    *" \t\n\r\0\x1c\x85\xa0\u2028\u3000\u200d\ufeff\ufffd\u0301\u0600\u2581'.,-/_aZ7",
    *("  ", "\n\n", "'s", "'LL", "the", " The", "12345", "\xe9", "\u0130", "\u017f", "\ufb01"),
    *("\xb2", "\u0663", "\u4e2d\u6587", "\ud55c", "\u0915\u093f", "\U0001f600", "\U0010fffd"),
)
_PROBES = 400
_MOST_ADDED_TOKENS_PROBED = 8


class Encoded(NamedTuple):
    ids: Integers
    sizes: Integers
    """For each text."""

    def equals(self, other: "Encoded") -> bool:
        return np.array_equal(self.sizes, other.sizes) and np.array_equal(self.ids, other.ids)


class DisagreementError(ShardmillError):
    """The faster engine cannot be trusted with this tokenizer and corpus."""


@contextmanager
def _failing_as(kind: type[ShardmillError], what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is no Exception
        raise kind(f"{what} ({error!s:.200})") from None


class Reference:
    name = "tokenizers"

    def __init__(self, spec: TokenizerSpec) -> None:
        for variable, value in _ONE_THREAD.items():
            os.environ.setdefault(variable, value)
        self.spec, self.tokenizer = spec, Tokenizer.from_buffer(spec.definition)
        self.special_ids: list[int] = (
            self.tokenizer.encode("", add_special_tokens=True).ids if spec.special_tokens else []
        )

    def encode(self, texts: list[str]) -> Encoded:
        return self.encode_with(texts, special_tokens=self.spec.special_tokens)

    def encode_with(self, texts: list[str], *, special_tokens: bool) -> Encoded:
        with _failing_as(ShardmillError, f"the tokenizer {self.spec.name} fails on this corpus"):
            encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
        sizes = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return Encoded(np.fromiter(ids, np.uint32, int(sizes.sum())), sizes)


class Fastokens:
    """It knows few post-processors, so the start and end tokens are added here."""

    name = "fastokens"

    def __init__(self, reference: Reference) -> None:
        import fastokens

        fields = {**decode_fields(reference.spec.definition), "post_processor": None}
        with _failing_as(DisagreementError, "fastokens does not support the tokenizer"):
            self._inner = fastokens.Tokenizer.from_json_str(msgspec.json.encode(fields).decode())
            self._leading = reference.tokenizer.encode("a").sequence_ids.index(0)
        self._special_ids = reference.special_ids

    def encode(self, texts: list[str]) -> Encoded:
        with _failing_as(DisagreementError, "fastokens failed"):
            data, offsets = self._inner.encode_batch_flat(texts)
        ids, bounds = np.frombuffer(data, "<u4"), np.frombuffer(offsets, "<i8")
        special = self._special_ids
        if special:
            places = [
                bounds[:-1] if at < self._leading else bounds[1:] for at in range(len(special))
            ]
            ids = np.insert(ids, np.stack(places, axis=1).ravel(), np.tile(special, len(texts)))
        return Encoded(ids, np.diff(bounds) + len(special))


def require_agreement(fast: Fastokens, reference: Reference, texts: list[str]) -> None:
    if not fast.encode(texts).equals(reference.encode(texts)):
        raise DisagreementError(f"{fast.name} gave other ids than tokenizers")


def _probes(tokenizer: Tokenizer) -> list[str]:
    """What a sample of a corpus would rarely hold: odd white space, marks and added tokens."""
    added = {
        (token.lstrip, token.rstrip, token.single_word, token.normalized, token.special): token
        for _, token in sorted(tokenizer.get_added_tokens_decoder().items())
    }
    contents = [token.content for token in added.values()][:_MOST_ADDED_TOKENS_PROBED]
    parts, chance = [*_AWKWARD, *contents * 4], random.Random(0)
    mixed = ["".join(chance.choices(parts, k=chance.randint(1, 8))) for _ in range(_PROBES)]
    return [*mixed, *(f"{text} a {text}a{text}  {text}\n" for text in contents)]


def faster_engine(reference: Reference) -> Fastokens | None:
    """The answer follows from the tokenizer alone, so every worker finds the same."""
    if not isinstance(reference.tokenizer.model, models.BPE):
        return None
    try:
        fast = Fastokens(reference)
        require_agreement(fast, reference, _probes(reference.tokenizer))
    except (ImportError, ShardmillError):
        return None
    return fast
