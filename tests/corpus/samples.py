"""Small corpora, and a reader of the output that shares no code with the product."""

import json
import random
import struct
from pathlib import Path

import numpy as np

_LEXICON = (
    "the of and a to in is you that it he was for on are mill shard grain stone river Wheel "
    "don't we'll 7 42 2026 3.14 (x) end. Why? naïve Zürich 東京 данные ελπίδα \U0001f600 "
    'def __init__ "quoted" back\\slash'
)
_WORDS = _LEXICON.split()
_GAPS = [" "] * 12 + ["  ", "\n", "\n\n", "\t", ", ", ". "]


def texts(count, seed=0, words=30):
    """Each is different, and begins with its number."""
    chance = random.Random(seed)
    return [
        f"{number}"
        + "".join(
            chance.choice(_GAPS) + chance.choice(_WORDS) for _ in range(chance.randint(0, words))
        )
        for number in range(count)
    ]


def json_lines(documents):
    records = (doc if isinstance(doc, dict) else {"text": doc} for doc in documents)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def read_documents(prefix):
    """For each document, its sequences."""
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, count, boundaries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * count + 8 * boundaries)
    ids = np.fromfile(f"{prefix}.bin", {8: "<u2", 4: "<i4"}[code])
    sizes = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // ids.itemsize
    assert [*starts, len(ids)] == [0, *np.cumsum(sizes)]
    rows = [ids[start : start + size].tolist() for start, size in zip(starts, sizes, strict=True)]
    cuts = np.frombuffer(index, "<i8", boundaries, 34 + 12 * count)
    assert (cuts[0], cuts[-1]) == (0, count)
    return [rows[cuts[at] : cuts[at + 1]] for at in range(boundaries - 1)]


def read_rows(prefix):
    return [row for (row,) in read_documents(prefix)]


def read_texts(prefix):
    """Of a dataset made with the `byte_tokenizer` fixture."""
    return [bytes(row).decode() for row in read_rows(prefix)]


def shuffled(items, seed):
    order = np.arange(len(items))
    np.random.default_rng(seed).shuffle(order)
    return [items[at] for at in order]
