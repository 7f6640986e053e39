"""Seeded datasets of token ids, as skewed as those of text."""

import asyncio

import numpy as np

from benchmarks.harness import data_folder
from shardmill_workers.formats.indexed import PairWriter

VOCABULARY = 50_257
PAD_ID = 0

_BLOCK_TOKENS = 1 << 22


def token_dataset(samples: int, length: int) -> str:
    """The prefix of `samples` sequences, each padded from a random length to `length`."""
    prefix = data_folder("tokens") / f"{samples}x{length}"
    if not prefix.with_suffix(".done").exists():
        asyncio.run(_write(str(prefix), samples, length))
        prefix.with_suffix(".done").touch()
    return str(prefix)


async def _write(prefix: str, samples: int, length: int) -> None:
    random = np.random.default_rng(0)
    # A log-uniform id follows Zipf's law.
    pool = (VOCABULARY ** random.random(2 * _BLOCK_TOKENS)).astype(np.uint16)
    step = _BLOCK_TOKENS // length
    async with PairWriter(f"{prefix}.bin", f"{prefix}.idx", np.uint16, "megatron") as writer:
        for start in range(0, samples, step):
            count, at = min(step, samples - start), random.integers(_BLOCK_TOKENS)
            rows = pool[at : at + count * length].reshape(count, length)
            filled = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
            await writer.write_tokens(np.where(filled, rows, PAD_ID))
            writer.add_sequences(np.full(count, length, np.int32))
            writer.add_documents(np.ones(count, np.int32))
