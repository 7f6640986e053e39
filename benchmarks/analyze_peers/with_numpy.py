"""The plain numpy script that writes the same files, for samples of one length, padded with 0.

python -m benchmarks.analyze_peers.with_numpy PREFIX LENGTH VOCABULARY DST
"""

import os
import struct
import sys
from typing import Any

import numpy as np

CODES = {"uint8": 1, "uint16": 6, "uint32": 7, "uint64": 8}
# The fastest of 128 to 2,048: larger blocks spend most of their time on page faults.
ROWS_AT_ONCE = 128


def save(prefix: str, values: Any, sizes: Any) -> None:
    dtype = np.min_scalar_type(values.max())
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    values.astype(dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype.name], len(sizes), 2))
        sizes.astype(np.int32).tofile(index)
        ((sizes.cumsum() - sizes) * dtype.itemsize).tofile(index)
        np.array([0, len(sizes)]).tofile(index)


def main(prefix: str, length: int, vocabulary: int, folder: str) -> None:
    rows = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r")).reshape(-1, length)
    blocks = [rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE)]
    counts = np.zeros(vocabulary, np.int64)
    for block in blocks:
        counts += np.bincount(block.ravel(), minlength=vocabulary)
    counts[0] = 0
    save(f"{folder}/total_vocab_freq/total_vocab_freq_metric_value", counts, np.array([vocabulary]))
    table = -np.log(np.maximum(counts, 1) / np.maximum(counts, 1).sum())
    table[0] = 0
    values = np.concatenate([table.take(block).sum(1) for block in blocks]).astype(np.int64)
    order = values.astype(np.min_scalar_type(values.max())).argsort(kind="stable")
    distinct, sizes = np.unique(values, return_counts=True)
    merged = np.add.reduceat(sizes, np.arange(0, len(sizes), max(1, len(sizes) // 100)))
    stem = f"{folder}/vocab_rarity/vocab_rarity"
    save(f"{stem}_sample_to_metric", values, np.ones(len(values), np.int64))
    save(f"{stem}_index_to_metric", distinct, np.ones(len(distinct), np.int64))
    save(f"{stem}_index_to_sample", order, sizes)
    save(f"{stem}_index_to_sample_percentile_merged", order, merged)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
