"""Looks at a few values where metadata does not say which tensor is which."""

from collections.abc import Sequence

from shardmill_workers.checkpoint.tensor.views import Tensor
from shardmill_workers.transfer.fetching import peek

SAMPLE_BYTES = 512


async def rounds_to(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """For each master weight and model weight: whether the second starts as the first, rounded."""
    contents = [
        c for master, model in pairs for c in (master.cast(model.dtype, "").content, model.content)
    ]
    samples = await peek(contents, SAMPLE_BYTES)
    return [
        master.shape == model.shape and samples[2 * index] == samples[2 * index + 1]
        for index, (master, model) in enumerate(pairs)
    ]


async def samples_of(tensors: Sequence[Tensor]) -> list[bytes]:
    """Some bytes from the start, the middle and the end of each."""
    count = SAMPLE_BYTES // 8
    starts = [(t, max(t.numel - count, 0) * half // 2) for t in tensors for half in range(3)]
    found = await peek([t.flat_slice(at, (count,)).content for t, at in starts], SAMPLE_BYTES)
    return [b"".join(found[first : first + 3]) for first in range(0, len(found), 3)]
