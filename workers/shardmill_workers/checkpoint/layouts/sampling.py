"""Looks at a few values where metadata does not say which tensor is which."""

from collections.abc import Sequence

from shardmill_workers.checkpoint.tensors import Tensor
from shardmill_workers.transfer.fetching import peek

SAMPLE_BYTES = 512


async def rounds_to(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """For each master weight and model weight: whether the second is the first, rounded."""
    contents = [
        c for master, model in pairs for c in (master.cast(model.dtype, "").content, model.content)
    ]
    samples = await peek(contents, SAMPLE_BYTES)
    return [
        master.shape == model.shape and samples[2 * index] == samples[2 * index + 1]
        for index, (master, model) in enumerate(pairs)
    ]
