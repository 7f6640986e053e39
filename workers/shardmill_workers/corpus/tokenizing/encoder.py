"""Turns documents into the sequences that a dataset stores."""

import random

import numpy as np

from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.tokenizing.probing import find_shortcut
from shardmill_workers.corpus.tokenizing.reference import Reference
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel, SentenceSplitter
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.formats.indexed import Integers

_PASSAGES = 4
_PASSAGE_CHARACTERS = 256


class Encoder:
    def __init__(self, spec: TokenizerSpec, sentences: SentenceModel | None, *, fast: bool) -> None:
        self._spec, self._reference = spec, Reference(spec)
        self._shortcut = find_shortcut(self._reference) if fast else None
        self._engine = self._shortcut or self._reference
        self._splitter = SentenceSplitter(sentences) if sentences else None
        self.engine_name = self._engine.name
        self.batch_bytes = (self._reference if sentences else self._engine).batch_bytes

    def check(self, texts: list[str], chance: random.Random) -> None:
        """Raise `DisagreementError` if the engines differ on random passages of these texts."""
        if self._shortcut and texts:
            sample = []
            for text in chance.choices(texts, k=_PASSAGES):
                start = chance.randrange(max(len(text) - _PASSAGE_CHARACTERS, 0) + 1)
                sample.append(text[start : start + _PASSAGE_CHARACTERS])
            self._shortcut.require_agreement(sample)

    def encode(self, texts: list[str], positions: Integers) -> Sequences:
        """A text that gives no token of its own is dropped, whatever start token it would get."""
        if self._splitter:
            split = [self._splitter.split(text) for text in texts]
            positions = np.repeat(positions, np.fromiter(map(len, split), np.int64, len(split)))
            texts = [sentence for sentences in split for sentence in sentences]
        ids, sizes = self._engine.encode(texts)
        kept = sizes > len(self._reference.special_ids)
        if not kept.all():
            ids, sizes, positions = ids[np.repeat(kept, sizes)], sizes[kept], positions[kept]
        ids = ids.astype(self._spec.dtype)
        if self._spec.eod_id is not None:
            ends_document = np.diff(positions, append=-1) != 0
            ids = np.insert(ids, np.cumsum(sizes)[ends_document], self._spec.eod_id)
            sizes = sizes + ends_document
        return Sequences(ids, sizes.astype(np.int32), positions)
