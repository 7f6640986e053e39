"""Writes and reads indexed datasets with no code of the product, so that tests can judge it."""

import json
import struct
from itertools import pairwise
from pathlib import Path

import numpy as np

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
DEEPSPEED_TYPES = dict(
    enumerate(["uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"], 1)
)


def write_flat(prefix, tokens, sizes, dtype="uint16", code=None, boundaries=None):
    sizes = np.asarray(sizes, np.int64)
    boundaries = np.arange(len(sizes) + 1) if boundaries is None else boundaries
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:
        counts = len(sizes), len(boundaries)
        index.write(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code or MEGATRON_CODES[dtype], *counts)
        )
        index.write(sizes.astype("<i4").tobytes())
        index.write(((sizes.cumsum() - sizes) * np.dtype(dtype).itemsize).tobytes())
        index.write(np.asarray(boundaries, "<i8").tobytes())
    return str(prefix)


def write_dataset(prefix, sequences, **options):
    tokens = np.concatenate([np.empty(0, np.int64), *(row for row in sequences if len(row))])
    return write_flat(prefix, tokens, [len(row) for row in sequences], **options)


def write_sharded(prefix, sequences, cuts, dtype="uint16"):
    shards = []
    for number, (start, stop) in enumerate(pairwise([0, *cuts, len(sequences)])):
        part = sequences[start:stop]
        name = Path(write_dataset(f"{prefix}-{number:05}", part, dtype=dtype)).name
        counts = {"sequences": len(part), "documents": len(part), "tokens": sum(map(len, part))}
        shards.append({"name": name, **counts})
    manifest = {"format": "shardmill-dataset", "version": 1, "dtype": dtype, "shards": shards}
    Path(f"{prefix}.manifest.json").write_text(json.dumps(manifest))
    return str(prefix)


def random_sequences(count, longest=40, vocabulary=300, seed=0, shortest=1):
    """Low ids are the common ones, as in real text."""
    random = np.random.default_rng(seed)
    sizes = random.integers(shortest, longest + 1, count)
    return [(random.random(size) ** 3 * vocabulary).astype(np.int64) for size in sizes]


def read_rows(prefix):
    """The rows of a pair in DeepSpeed's dialect, as lists."""
    index = Path(f"{prefix}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    values = np.fromfile(f"{prefix}.bin", DEEPSPEED_TYPES[code])
    sizes = np.frombuffer(index, "<i4", count, 34)
    return [row.tolist() for row in np.split(values, sizes.cumsum()[:-1])]


def folder_bytes(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
