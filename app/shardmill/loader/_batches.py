"""Turns loads into the tensors that a trainer takes."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from shardmill.loader._feed import Load
from shardmill_workers.formats.indexed import Integers

if TYPE_CHECKING:
    from torch import Tensor

Batch = dict[str, "Tensor"]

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

    def batches(self, load: Load) -> Iterator[Batch]:
        """Every tensor is contiguous and has memory of its own, which the trainer may keep."""
        from torch import from_numpy

        inputs = load.tokens[:, :-1]
        labels = load.tokens[:, 1:] if self._shift_labels else inputs
        for first in range(0, len(inputs), self._rows):
            rows = slice(first, first + self._rows)
            batch = {
                "input_ids": from_numpy(self._widen(inputs[rows])),
                "labels": from_numpy(self._widen(labels[rows])),
            }
            if len(load.segment_starts):
                start, size = first * inputs.shape[1], self._rows * inputs.shape[1]
                low, high = load.segment_starts.searchsorted([start, start + size])
                edges = np.append(load.segment_starts[low:high] - start, size)
                positions = np.arange(size) - np.repeat(edges[:-1], np.diff(edges))
                batch["position_ids"] = from_numpy(positions.reshape(self._rows, -1))
                batch["cu_seqlens"] = from_numpy(edges.astype(np.int32))
            if self._device is not None:
                batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
            yield batch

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
