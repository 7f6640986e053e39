"""Turns loads into the tensors that a trainer takes."""

import weakref
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from shardmill.loader._feed import Load
from shardmill_workers.formats.indexed import Integers

if TYPE_CHECKING:
    from torch import Tensor

TensorBatch = dict[str, "Tensor"]

NO_LABEL = -100

# Widening this many tokens takes some tens of microseconds.
_QUICK_TOKENS = 1 << 15
_SPARE_ARRAYS = 16


class Batcher:
    def __init__(self, rows: int, shift_labels: bool, pin_memory: bool) -> None:
        import torch

        self._rows, self._shift_labels = rows, shift_labels
        self._spare: deque[Integers] = deque(maxlen=_SPARE_ARRAYS)
        self._device = None
        if pin_memory and torch.cuda.is_available():
            self._device = torch.cuda.current_device()

    def enter_thread(self) -> None:
        """Pinning in a new thread would otherwise make a context on the first GPU."""
        import torch

        if self._device is not None:
            torch.cuda.set_device(self._device)

    def is_quick(self, load: Load) -> bool:
        """Whether making a batch when it is asked for costs the trainer next to nothing."""
        plain = self._device is None and not len(load.segment_starts)
        return plain and self._rows * (load.tokens.shape[1] - 1) <= _QUICK_TOKENS

    def batches(self, load: Load) -> Iterator[TensorBatch]:
        """Every tensor is contiguous, and the trainer may keep or change it."""
        from torch import from_numpy

        inputs = load.tokens[:, :-1]
        labels = load.tokens[:, 1:] if self._shift_labels else inputs
        segments = self._segments(load) if len(load.segment_starts) else None
        for first in range(0, len(inputs), self._rows):
            rows = slice(first, first + self._rows)
            batch = {
                "input_ids": from_numpy(self._widen(inputs[rows])),
                "labels": from_numpy(self._widen(labels[rows])),
            }
            if segments:
                batch["position_ids"], batch["cu_seqlens"] = map(from_numpy, next(segments))
            if self._device is not None:
                batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
            if self._shift_labels:  # or Hugging Face's loss would shift them once more
                batch["shift_labels"] = batch["labels"]
            yield batch

    def _segments(self, load: Load) -> Iterator[tuple[Integers, Integers]]:
        """For each batch, the positions within segments, and the segments' edges."""
        length = load.tokens.shape[1] - 1
        size, total = self._rows * length, len(load.tokens) * length
        starts, narrow = load.segment_starts, np.min_scalar_type(length)
        positions = (starts % length).astype(narrow).repeat(np.diff(starts, append=total))
        positions = positions.reshape(-1, self._rows, length)
        np.subtract(np.arange(length, dtype=narrow), positions, out=positions)
        edges = np.append(starts % size, 0).astype(np.int32)
        cuts = starts.searchsorted(np.arange(0, total + 1, size)).tolist()
        for own_positions, (low, high) in zip(positions, pairwise(cuts), strict=True):
            own_edges = edges[low : high + 1].copy()
            own_edges[-1] = size
            yield self._widen(own_positions), own_edges

    def _widen(self, tokens: Integers) -> Integers:
        """Large arrays are used again once the trainer has let go of them.

        malloc would return them to the system each time, and faulting in new pages costs
        several times as much as filling them.
        """
        if tokens.size <= _QUICK_TOKENS:
            return tokens.astype(np.int64, order="C")
        memory = self._spare.pop() if self._spare else np.empty(tokens.shape, np.int64)
        np.copyto(memory, tokens, "unsafe")
        lent = memory.view()  # lives as long as any tensor that shares its memory
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return lent
