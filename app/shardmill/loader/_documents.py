"""Where documents start in the stream of tokens, looked up in the indexes as they are needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.loader._open_files import OpenFiles
from shardmill.loader._shuffle import Numbers
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.indexed import Pair

_MOST_REMEMBERED_BITS = 18
_NEAR = 4
"""A search ends this near to its document: reading the neighbours costs less than going on."""


class DocumentStarts:
    """Numbers the documents of all pairs as one run. Every search begins with the same few
    steps, so the start of each `stride`th document is remembered once it has been read."""

    def __init__(self, pairs: Sequence[Pair], files: OpenFiles) -> None:
        self._files, self._pairs = files, pairs
        self._indexes = files.add([pair.index for pair in pairs])
        self._firsts = np.cumsum([0, *(pair.texts for pair in pairs)])
        self._edges = np.cumsum([0, *(pair.tokens for pair in pairs)])
        layouts = [
            (p.documents, p.sequences, p.width, p.layout.offset_at(0), p.layout.boundary_at(0))
            for p in pairs
        ]
        self._layouts = np.array(layouts).T
        self._total = int(self._firsts[-1])
        self._stride = max(_NEAR, 1 << max(self._total.bit_length() - _MOST_REMEMBERED_BITS, 0))
        self._marks = -(-self._total // self._stride)
        self._remembered: Numbers | None = None

    def segment_starts(self, starts: Numbers, length: int) -> Numbers:
        """Where a row or a document starts, among the tokens of these rows laid end to end."""
        first, last = self._before(np.concatenate([starts, starts + length])).reshape(2, -1)
        counts = np.minimum(last + _NEAR, self._total) - first
        self._require(counts > 0, first)
        ends = counts.cumsum()
        documents = np.arange(ends[-1]) + (first - ends + counts).repeat(counts)
        # A document outside its row comes to lie on that row's edge.
        found = (self._read(documents) - starts.repeat(counts)).clip(0, length)
        found[ends - counts] = 0
        found += np.arange(0, len(starts) * length, length).repeat(counts)
        steps = np.append(found[1:], len(starts) * length) - found
        self._require(steps >= 0, documents)
        return np.asarray(found[steps > 0])

    def span(self, document: int) -> tuple[int, int]:
        """Its first token, and the one after its last."""
        documents = np.arange(document, min(document + 2, self._total))
        start, stop = map(int, np.append(self._read(documents), self._edges[-1])[:2])
        self._require(np.array([start <= stop]), documents)
        return start, stop

    def _before(self, tokens: Numbers) -> Numbers:
        """For each token, the last document that starts before it, rounded down to `_NEAR`."""
        marks = self._marks_before(tokens)
        documents, step = marks * self._stride, self._stride
        while (step := step // 2) >= _NEAR:
            tried = documents + step
            found = self._read(np.minimum(tried, self._total - 1))
            np.copyto(documents, tried, where=(found < tokens) & (tried < self._total))
        return documents

    def _marks_before(self, tokens: Numbers) -> Numbers:
        size = 1 << (self._marks - 1).bit_length()
        if self._remembered is None:  # -1 is a start that has not been read
            self._remembered = np.where(np.arange(size) < self._marks, -1, self._edges[-1] + 1)
        known = self._remembered
        marks, step = np.zeros_like(tokens), size
        while step := step // 2:
            found = known.take(tried := marks + step)
            if found[found.argmin()] < 0:
                new = tried[unknown := found < 0]
                found[unknown] = known[new] = self._read(new * self._stride)
            marks += (found < tokens) * step
        return marks

    def _read(self, documents: Numbers) -> Numbers:
        """The token at which each starts."""
        at: Any = self._firsts.searchsorted(documents, "right") - 1 if len(self._pairs) > 1 else 0
        index = self._indexes[at]
        is_marked, count, width, offsets_at, boundaries_at = self._layouts[:, at]
        sequences = documents - self._firsts[at]
        if is_marked.all():
            sequences = self._files.read_numbers(index, boundaries_at + 8 * sequences, "<i8")
        elif is_marked.any():
            some, places = is_marked > 0, boundaries_at + 8 * sequences
            sequences[some] = self._files.read_numbers(index[some], places[some], "<i8")
        self._require((sequences >= 0) & (sequences <= count), documents)
        places = offsets_at + 8 * np.minimum(sequences, count - 1)
        offsets = self._files.read_numbers(index, places, "<i8")
        starts, end = self._edges[at] + offsets // width, self._edges[at + 1]
        self._require((offsets >= 0) & (starts <= end), documents)
        return np.asarray(np.where(sequences < count, starts, end))

    def _require(self, sound: NDArray[np.bool_], documents: Numbers) -> None:
        if not sound.all():
            pair = self._pairs[self._firsts.searchsorted(documents[sound.argmin()], "right") - 1]
            raise DamagedFileError(
                f"{pair.index.location} is damaged: its documents do not follow each other; "
                "copy it again"
            )
