"""Has `tokenizers` encode each distinct word once, as BERT's, XLM-R's and T5's allow."""

from collections import defaultdict
from itertools import compress, count, islice
from typing import Any

import msgspec
import numpy as np

from shardmill_workers.corpus.tokenizing.fast_engines import DisagreementError, FastEngine
from shardmill_workers.corpus.tokenizing.reference import Encoded, Reference, failing_as, flattened
from shardmill_workers.corpus.tokenizing.spec import decode_fields
from shardmill_workers.formats.indexed import Integers
from shardmill_workers.sizes import MIB

_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "Precompiled"}
_LOCAL_NORMALIZERS |= {"NFC", "NFD", "NFKC", "NFKD"}
_SPACE_DROPPERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_REMEMBERED_BYTES = 64 * MIB
_ENTRY_BYTES = 140
_SEPARATORS = "^~|@%;,."
_WORDS_IN_A_TEXT = 128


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


def _bounds(sizes: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(sizes)])


def _rows_of(ids: Integers, bounds: Integers, rows: Integers) -> Encoded:
    starts = bounds[rows]
    sizes = bounds[rows + 1] - starts
    places = np.repeat(starts - _bounds(sizes)[:-1], sizes)
    places += np.arange(len(places))
    return Encoded(ids[places], sizes)


class _WordEncoder:
    """Puts many words in one text, with a mark between them: a text costs as much as a word."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._mark, self._mark_id = "", -1
        spelling = reference.tokenizer.id_to_token
        for mark, ids in zip(_SEPARATORS, self._rows([f" {m}" for m in _SEPARATORS]), strict=True):
            if len(ids) == 1 and (spelling(ids[0]) or "").endswith(mark):
                self._mark, self._mark_id = mark, ids[0]
                break

    def _rows(self, texts: list[str]) -> list[list[int]]:
        return self._reference.rows(texts, special_tokens=False)

    def _one_by_one(self, words: list[str]) -> Encoded:
        # Each keeps its space, with which a combining mark would be normalized.
        return flattened(self._rows([w[1:] if w.startswith(" ") else f" {w}" for w in words]))

    def _together(self, words: list[str]) -> Encoded:
        ending = f" {self._mark}"
        ids = np.array(self._rows([f" {f'{ending} '.join(words)}{ending}"])[0], np.uint32)
        is_mark = ids == self._mark_id
        ends = np.flatnonzero(is_mark)
        if len(ends) != len(words):  # a word was normalized into the mark
            return self._one_by_one(words)
        return Encoded(ids[~is_mark], np.diff(ends, prepend=-1) - 1)

    def encode(self, words: list[str]) -> Encoded:
        is_alone = np.array([self._mark in word or word[:1] == " " for word in words], bool)
        others = list(compress(words, (~is_alone).tolist()))
        parts = [self._one_by_one(list(compress(words, is_alone.tolist())))]
        for at in range(0, len(others), _WORDS_IN_A_TEXT):
            parts.append(self._together(others[at : at + _WORDS_IN_A_TEXT]))
        ids, sizes = map(np.concatenate, zip(*parts, strict=True))
        return _rows_of(ids, _bounds(sizes), np.argsort(np.argsort(~is_alone, kind="stable")))


class WordCache(FastEngine):
    name = Reference.name
    batch_bytes = 2 * Reference.batch_bytes

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        with failing_as(DisagreementError, "the tokenizer is written in an older way"):
            is_fit = _stops_at_spaces(reference)
        if not is_fit:
            raise DisagreementError("the tokenizer looks across spaces")
        self._encoder = _WordEncoder(reference)
        self._remember([], flattened([]))

    def _remember(self, words: list[str], encoded: Encoded) -> None:
        numbers = count()
        self._rows = defaultdict(numbers.__next__, zip(words, numbers, strict=False))
        """Looking a new word up gives it the next row."""
        self._ids, self._bounds = encoded.ids, _bounds(encoded.sizes)
        self._uses = np.zeros(len(words), np.int64)
        self._characters = sum(map(len, words))

    def _forget_rare_words(self) -> None:
        """Keep the words that came again, as far as they leave room for new ones."""
        ranked = np.argsort(-self._uses, kind="stable")[: len(self._uses) // 2]
        words = np.array(list(self._rows), object)[ranked]
        weights = np.diff(self._bounds)[ranked] * 4 + [2 * len(word) for word in words]
        kept = (self._uses[ranked] > 1) & (np.cumsum(weights) <= _REMEMBERED_BYTES // 4)
        self._rows.clear()
        self._remember(words[kept].tolist(), _rows_of(self._ids, self._bounds, ranked[kept]))

    def _learn_new_words(self) -> None:
        words = list(islice(reversed(self._rows), len(self._rows) - len(self._uses)))[::-1]
        ids, sizes = self._encoder.encode(words)
        self._ids = np.concatenate([self._ids, ids])
        self._bounds = np.concatenate([self._bounds, self._bounds[-1] + np.cumsum(sizes)])
        self._uses = np.concatenate([self._uses, np.zeros(len(words), np.int64)])
        self._characters += sum(map(len, words))

    def _encode_bare(self, texts: list[str]) -> Encoded:
        words: list[str] = []
        firsts = []
        for text in texts:
            firsts.append(len(words))
            words += text.split(" ")
            words[firsts[-1]] = f" {words[firsts[-1]]}"  # marks the word that no space precedes
        rows = np.fromiter(map(self._rows.__getitem__, words), np.int64, len(words))
        if len(self._rows) > len(self._uses):
            self._learn_new_words()
        np.add.at(self._uses, rows, 1)
        ids, sizes = _rows_of(self._ids, self._bounds, rows)
        held = self._ids.nbytes + 2 * self._characters + _ENTRY_BYTES * len(self._uses)
        if held > _REMEMBERED_BYTES:
            self._forget_rare_words()
        return Encoded(ids, np.diff(_bounds(sizes)[[*firsts, len(words)]]))
