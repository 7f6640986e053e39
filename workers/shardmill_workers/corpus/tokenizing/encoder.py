"""Turns documents into the sequences that a dataset stores."""

import random
from itertools import groupby

import numpy as np

from shardmill_workers.corpus.reading.records import Column
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.tokenizing import long_texts
from shardmill_workers.corpus.tokenizing.probing import find_fast_engine
from shardmill_workers.corpus.tokenizing.reference import Encoded, Reference, joined
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel, SentenceSplitter
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.formats.indexed import Integers

_CHARACTERS_TO_A_PASSAGE = 1 << 19
_PASSAGE_CHARACTERS = 256


class Encoder:
    def __init__(self, spec: TokenizerSpec, sentences: SentenceModel | None, *, fast: bool) -> None:
        self._spec, self._reference = spec, Reference(spec)
        self._fast = find_fast_engine(self._reference) if fast else None
        self._engine = self._fast or self._reference
        self._splitter = SentenceSplitter(sentences) if sentences else None
        self._can_cut = long_texts.can_be_cut(self._reference.tokenizer)
        special, leading = self._reference.special_ids, self._reference.leading
        self._before, self._after = special[:leading], special[leading:]
        self._chance, self._unchecked = random.Random(0), 0
        self.engine_name = self._engine.name
        self.batch_bytes = (self._reference if sentences else self._engine).batch_bytes

    def encode(self, columns: list[Column], positions: Integers) -> list[Sequences]:
        """A text that gives no token of its own is dropped, whatever start token it would get.

        If another key of its record has tokens, it is an empty sequence instead, so that the
        keys' datasets line up. Raises `DisagreementError` if the engines differ on a sample.
        """
        encoded = [self._encode_column(column, positions) for column in columns]
        if len(encoded) == 1:
            return encoded
        kept = np.isin(positions, np.concatenate([found.positions for found in encoded]))
        return [found.with_empty_documents(positions[kept]) for found in encoded]

    def _encode_column(self, texts: Column, positions: Integers) -> Sequences:
        if self._splitter or list in map(type, texts):
            split = self._splitter.split if self._splitter else lambda text: [text]
            lists = [text if isinstance(text, list) else split(text) for text in texts]
            positions = np.repeat(positions, np.fromiter(map(len, lists), np.int64, len(lists)))
            texts = [sentence for sentences in lists for sentence in sentences]
        self._check(texts)
        ids, sizes = self._encode_texts(texts)
        kept = sizes > len(self._reference.special_ids)
        if not kept.all():
            ids, sizes, positions = ids[np.repeat(kept, sizes)], sizes[kept], positions[kept]
        ids, eod_id = ids.astype(self._spec.dtype), self._spec.eod_id
        if eod_id is not None and self._after[-1:] != [eod_id]:  # T5 ends each text itself
            ends_document = np.diff(positions, append=-1) != 0
            ids = np.insert(ids, np.cumsum(sizes)[ends_document], eod_id)
            sizes = sizes + ends_document
        return Sequences(ids, sizes.astype(np.int32), positions)

    def begin_task(self, seed: int) -> None:
        """What is sampled then follows from the task, whichever worker has it."""
        self._chance, self._unchecked = random.Random(seed), 4 * _CHARACTERS_TO_A_PASSAGE

    def _check(self, texts: list[str]) -> None:
        if self._fast and texts:
            self._unchecked += sum(map(len, texts))
            passages, self._unchecked = divmod(self._unchecked, _CHARACTERS_TO_A_PASSAGE)
            sample = []
            for text in self._chance.choices(texts, k=passages):
                start = self._chance.randrange(max(len(text) - _PASSAGE_CHARACTERS, 0) + 1)
                sample.append(text[start : start + _PASSAGE_CHARACTERS])
            if sample:
                self._fast.require_agreement(sample)

    def _encode_texts(self, texts: list[str]) -> Encoded:
        longest = 2 * long_texts.PIECE_CHARACTERS
        if not self._can_cut or max(map(len, texts), default=0) <= longest:
            return self._engine.encode(texts)
        parts: list[Encoded] = []
        for is_long, some in groupby(texts, lambda text: len(text) > longest):
            alike = list(some)
            parts += map(self._encode_long, alike) if is_long else [self._engine.encode(alike)]
        return joined(parts)

    def _encode_long(self, text: str) -> Encoded:
        def bare(piece: str) -> Integers:
            ids = self._engine.encode([piece]).ids
            return ids[len(self._before) : len(ids) - len(self._after)]

        before, after = (np.array(ids, np.uint32) for ids in (self._before, self._after))
        ids = np.concatenate([before, long_texts.encode_in_pieces(text, bare), after])
        return Encoded(ids, np.array([len(ids)]))
