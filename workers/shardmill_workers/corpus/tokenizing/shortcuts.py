"""Faster ways to the ids of `tokenizers`, each of which is held to them."""

import random
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer, models

from shardmill_workers.corpus.tokenizing.reference import Encoded, Reference, failing_as, flattened
from shardmill_workers.corpus.tokenizing.spec import decode_fields
from shardmill_workers.errors import ShardmillError
from shardmill_workers.sizes import MIB

_AWKWARD = (
    *" \t\n\r\0\x1c\x85\xa0\u2028\u3000\u200d\ufeff\ufffd\u0301\u0344\u0600\u2581'.,-/_aZ7",
    *(" ", "  ", "\n\n", "'s", "'LL", "the", " The", "12345", "\xe9", "\u0130", "\u017f", "\ufb01"),
    *("\xb2", "\u0663", "\u4e2d\u6587", "\ud55c", "\u0915\u093f", "\U0001f600", "\U0010fffd"),
)
_PROBES = 400
_MOST_ADDED_TOKENS_PROBED = 8

_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "Precompiled"}
_LOCAL_NORMALIZERS |= {"NFC", "NFD", "NFKC", "NFKD"}
_SPACE_DROPPERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_REMEMBERED_BYTES = 48 * MIB
_ENTRY_BYTES = 130


class DisagreementError(ShardmillError):
    """A shortcut cannot be trusted with this tokenizer and corpus."""


class Shortcut(ABC):
    name: str
    batch_bytes: int

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        with failing_as(DisagreementError, "the tokenizer has no token for a letter"):
            self._leading: int = reference.tokenizer.encode("a").sequence_ids.index(0)

    @abstractmethod
    def _encode_bare(self, texts: list[str]) -> Encoded:
        """Without start and end tokens."""

    def encode(self, texts: list[str]) -> Encoded:
        (ids, sizes), special = self._encode_bare(texts), self._reference.special_ids
        if special:
            ends = np.cumsum(sizes)
            places = [ends - sizes if at < self._leading else ends for at in range(len(special))]
            ids = np.insert(ids, np.stack(places, axis=1).ravel(), np.tile(special, len(texts)))
        return Encoded(ids, sizes + len(special))

    def require_agreement(self, texts: list[str]) -> None:
        if not self.encode(texts).equals(self._reference.encode(texts)):
            raise DisagreementError(f"{self.name} gave other ids than plain tokenizers")


class Fastokens(Shortcut):
    name = "fastokens"
    batch_bytes = 2 * MIB

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        if not isinstance(reference.tokenizer.model, models.BPE):
            raise DisagreementError("fastokens knows only BPE")
        # It knows few post-processors, and all that they add is the start and end tokens.
        fields = {**decode_fields(reference.spec.definition), "post_processor": None}
        with failing_as(DisagreementError, "fastokens does not support the tokenizer"):
            import fastokens

            self._inner = fastokens.Tokenizer.from_json_str(msgspec.json.encode(fields).decode())

    def _encode_bare(self, texts: list[str]) -> Encoded:
        with failing_as(DisagreementError, "fastokens failed"):
            ids, offsets = self._inner.encode_batch_flat(texts)
        return Encoded(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for inner in part[key] for step in _steps(inner, key)]


def _stops_at_spaces(reference: Reference) -> bool:
    """Whether no step of the tokenizer looks across a space, or knows where in a text it is."""
    fields = decode_fields(reference.spec.definition)
    normalizers, splitters = (
        _steps(msgspec.json.decode(fields.get(name, b"null")), key)
        for name, key in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers"))
    )
    tokenizer = reference.tokenizer
    normalize = tokenizer.normalizer.normalize_str if normalizers else str
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        {step["type"] for step in normalizers} <= _LOCAL_NORMALIZERS
        and normalize(" ") == " "
        and any(step["type"] in _SPACE_DROPPERS for step in splitters[:1])
        and all(step.get("prepend_scheme") != "first" for step in splitters)
        and not any(" " in (normalize(t.content) if t.normalized else t.content) for t in added)
    )


class WordCache(Shortcut):
    """Has `tokenizers` encode each distinct word once, as BERT's, XLM-R's and T5's allow."""

    name = Reference.name
    batch_bytes = 2 * Reference.batch_bytes

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        with failing_as(DisagreementError, "the tokenizer is written in an older way"):
            is_fit = _stops_at_spaces(reference)
        if not is_fit:
            raise DisagreementError("the tokenizer looks across spaces")
        self._known: dict[str, bytes] = {}
        self._size = 0

    def _encode_bare(self, texts: list[str]) -> Encoded:
        if self._size > _REMEMBERED_BYTES:
            self._known, self._size = {}, 0
        split = [text.split(" ") for text in texts]
        for words in split:
            words[0] = " " + words[0]  # marks the one word that no space precedes
        self._learn(list(set(chain.from_iterable(split)).difference(self._known)))
        rows = [b"".join(map(self._known.__getitem__, words)) for words in split]
        sizes = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
        return Encoded(np.frombuffer(b"".join(rows), np.uint32), sizes)

    def _learn(self, words: list[str]) -> None:
        # Each keeps its space, with which a combining mark would be normalized.
        texts = [word[1:] if word.startswith(" ") else " " + word for word in words]
        ids, sizes = flattened(self._reference.rows(texts, special_tokens=False))
        data, bounds = ids.tobytes(), [0, *(4 * np.cumsum(sizes)).tolist()]
        self._known.update(zip(words, [data[a:b] for a, b in pairwise(bounds)], strict=True))
        self._size += len(data) + 2 * sum(map(len, words)) + _ENTRY_BYTES * len(words)


def _probes(tokenizer: Tokenizer) -> list[str]:
    """What a sample of a corpus would rarely hold: odd white space, marks and added tokens."""
    added = {
        (token.lstrip, token.rstrip, token.single_word, token.normalized, token.special): token
        for _, token in sorted(tokenizer.get_added_tokens_decoder().items())
    }
    contents = [token.content for token in added.values()][:_MOST_ADDED_TOKENS_PROBED]
    parts, chance = [*_AWKWARD, *contents * 4], random.Random(0)
    mixed = ["".join(chance.choices(parts, k=chance.randint(1, 8))) for _ in range(_PROBES)]
    return [*mixed, "", *(f"{text} a {text}a{text}  {text}\n" for text in contents)]


def find_shortcut(reference: Reference) -> Shortcut | None:
    """The answer follows from the tokenizer alone, so every worker finds the same."""
    for kind in (Fastokens, WordCache):
        with suppress(ShardmillError):
            shortcut = kind(reference)
            shortcut.require_agreement(_probes(reference.tokenizer))
            return shortcut
    return None
