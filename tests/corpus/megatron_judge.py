"""Prints what megatron-core's own reader finds in datasets, in a process of its own.

Its builder then writes those documents again, beside each dataset, as PREFIX-rebuilt.
"""

import json
import sys

import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder


def describe(prefix):
    dataset = IndexedDataset(prefix)
    cuts = dataset.document_indices.tolist()
    documents = [
        [dataset[at].tolist() for at in range(cuts[number], cuts[number + 1])]
        for number in range(len(cuts) - 1)
    ]
    builder = IndexedDatasetBuilder(f"{prefix}-rebuilt.bin", dtype=dataset.index.dtype)
    for rows in documents:
        tokens = torch.tensor([token for row in rows for token in row])
        builder.add_document(tokens, list(map(len, rows)))
    builder.finalize(f"{prefix}-rebuilt.idx")
    return {"dtype": dataset.index.dtype.__name__, "documents": documents}


if __name__ == "__main__":
    print(json.dumps([describe(prefix) for prefix in sys.argv[1:]]))
