"""Faster ways to the ids of `tokenizers`, each of which is held to them."""

import re
from abc import ABC, abstractmethod
from itertools import groupby

import msgspec
import numpy as np
from tokenizers import models

from shardmill_workers.corpus.tokenizing.reference import (
    Encoded,
    Reference,
    failing_as,
    flattened,
    joined,
)
from shardmill_workers.corpus.tokenizing.spec import decode_fields
from shardmill_workers.errors import ShardmillError
from shardmill_workers.sizes import MIB

# The regex engines of fastokens and tokenizers disagree on what a word character is, on whether
# U+180E is a space, and on whether a long s ends a contraction. Few vocabularies would show it.
_OTHER_CLASSES = re.compile(rb"\\\\[wWbBhH]|\[:")


def _is_disputed(text: str) -> bool:
    return "\u180e" in text or ("\u017f" in text and "'\u017f" in text)  # one is quicker to seek


class DisagreementError(ShardmillError):
    """A fast engine cannot be trusted with this tokenizer and corpus."""


class FastEngine(ABC):
    name: str
    batch_bytes: int

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    @abstractmethod
    def _encode_bare(self, texts: list[str]) -> Encoded:
        """Without start and end tokens."""

    def encode(self, texts: list[str]) -> Encoded:
        (ids, sizes), special = self._encode_bare(texts), self._reference.special_ids
        if special:
            ends, leading = np.cumsum(sizes), self._reference.leading
            places = [ends - sizes if at < leading else ends for at in range(len(special))]
            ids = np.insert(ids, np.stack(places, axis=1).ravel(), np.tile(special, len(texts)))
        return Encoded(ids, sizes + len(special))

    def require_agreement(self, texts: list[str]) -> None:
        if not self.encode(texts).equals(self._reference.encode(texts)):
            raise DisagreementError(f"{self.name} gave other ids than plain tokenizers")


class Fastokens(FastEngine):
    name = "fastokens"
    batch_bytes = 4 * MIB

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        if not isinstance(reference.tokenizer.model, models.BPE):
            raise DisagreementError("fastokens knows only BPE")
        if reference.spec.splits_special_tokens:
            raise DisagreementError("fastokens always takes a special token whole")
        # It knows few post-processors, and all that they add is the start and end tokens.
        fields = {**decode_fields(reference.spec.definition), "post_processor": None}
        steps = (fields.get("normalizer"), fields.get("pre_tokenizer"))
        if _OTHER_CLASSES.search(msgspec.json.encode(steps)):
            raise DisagreementError("fastokens reads the tokenizer's pattern otherwise")
        with failing_as(DisagreementError, "fastokens does not support the tokenizer"):
            import fastokens

            self._inner = fastokens.Tokenizer.from_json_str(msgspec.json.encode(fields).decode())

    def _encode_bare(self, texts: list[str]) -> Encoded:
        return joined(
            (self._encode_slowly if is_disputed else self._encode_fast)(list(alike))
            for is_disputed, alike in groupby(texts, _is_disputed)
        )

    def _encode_fast(self, texts: list[str]) -> Encoded:
        try:
            with failing_as(DisagreementError, "fastokens failed"):
                ids, offsets = self._inner.encode_batch_flat(texts)
        except DisagreementError:  # as at a byte that has no token, which tokenizers leaves out
            if len(texts) == 1:
                return self._encode_slowly(texts)
            return joined(
                map(self._encode_fast, (texts[: len(texts) // 2], texts[len(texts) // 2 :]))
            )
        return Encoded(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))

    def _encode_slowly(self, texts: list[str]) -> Encoded:
        return flattened(self._reference.rows(texts, special_tokens=False))
