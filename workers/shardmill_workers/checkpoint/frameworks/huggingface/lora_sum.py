"""A weight with its low-rank update added, a block of rows at a time."""

from collections.abc import Iterator
from functools import partial

from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.formats.floats import decode, encode
from shardmill_workers.storage import Buffer
from shardmill_workers.transfer.content import PART_BYTES, Content, Derived, Notes, Part


class _LoraSum(Content):
    def __init__(self, tensors: list[Tensor], scale: float) -> None:
        self._contents = [tensor.content for tensor in tensors]
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._rows, self._columns = tensors[1].shape
        self._scale, self._rank = scale, tensors[0].shape[0]
        self.size = tensors[1].numel * FLOAT32.size

    @property
    def grain(self) -> int:
        """Every block reads all of the right factor, so it should be no smaller than that."""
        base = self._contents[1]
        own = self._rank * self._columns * FLOAT32.size
        return max(own, base.grain * self.size // base.size)

    @property
    def spread(self) -> int:
        return self._contents[1].spread

    def _compute(self, begin: int, end: int, inputs: list[Buffer], _notes: Notes) -> Buffer:
        import numpy as np

        right, base, left, *lengths = map(decode, inputs, self._dtypes)
        with np.errstate(all="ignore"):
            # In fp32 the result would depend on the size of the block, and on the CPU.
            left = left.astype("float64").reshape(-1, self._rank) * self._scale
            total = left @ right.astype("float64").reshape(self._rank, -1)
            total += base.reshape(total.shape)
            if lengths:
                total *= (lengths[0] / np.linalg.norm(total, axis=1))[:, None]
        return encode(total.reshape(-1), FLOAT32)[begin:end]

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        row, (right, *by_row) = self._columns * FLOAT32.size, self._contents
        step = -(-max(PART_BYTES, self.grain) // row) + 1
        while start < stop:
            first = start // row
            last = min(first + step, -(-stop // row))
            end = min(stop, last * row)
            inputs = [list(right.parts(0, right.size))]
            for content in by_row:
                width = content.size // self._rows
                inputs.append(list(content.parts(first * width, last * width)))
            compute = partial(self._compute, start - first * row, end - first * row)
            yield Derived(end - start, inputs, compute)
            start = end


def lora_sum(
    base: Tensor, left: Tensor, right: Tensor, scale: float, lengths: Tensor | None = None
) -> Tensor:
    """`base + scale * left @ right` in fp32. With DoRA's `lengths`, each row is scaled to one."""
    rows, rank = base.shape[0], right.shape[0]
    if left.shape != (rows, rank) or right.numel * rows != rank * base.numel or not base.numel:
        raise ValueError(f"{list(left.shape)} by {list(right.shape)} is not {list(base.shape)}")
    tensors = [right, base.reshape(rows, -1), left, *([lengths.reshape(rows)] if lengths else [])]
    return Tensor(FLOAT32, base.shape, _LoraSum(tensors, scale))
