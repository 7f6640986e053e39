"""Turns documents into the sequences that a dataset stores."""

import random

import numpy as np

from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.corpus.tokenizing.engines import Reference, faster_engine, require_agreement
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel, SentenceSplitter
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec
from shardmill_workers.formats.indexed import Integers

_SAMPLE_CHARACTERS = 256


class Encoder:
    def __init__(self, spec: TokenizerSpec, sentences: SentenceModel | None, *, fast: bool) -> None:
        self._spec, self._reference = spec, Reference(spec)
        self._fast = faster_engine(self._reference) if fast else None
        self._engine = self._fast or self._reference
        self._splitter = SentenceSplitter(sentences) if sentences else None

    @property
    def engine_name(self) -> str:
        return self._engine.name

    def check(self, texts: list[str], passages: int, chance: random.Random) -> None:
        """Raise `DisagreementError` if the engines differ on random passages of these texts."""
        if self._fast and texts:
            sample = []
            for text in chance.choices(texts, k=passages):
                start = chance.randrange(max(len(text) - _SAMPLE_CHARACTERS, 0) + 1)
                sample.append(text[start : start + _SAMPLE_CHARACTERS])
            require_agreement(self._fast, self._reference, sample)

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
