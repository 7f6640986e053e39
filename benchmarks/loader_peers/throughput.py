"""Tokens for each CPU second, in the trainer and its workers together, once they are running.

python -m benchmarks.loader_peers.throughput WHO PREFIX SEQ_LEN BATCH TOKENS
"""

import json
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks._tokens import VOCABULARY
from benchmarks.harness.usage import cpu_seconds
from shardmill.loader import TokenLoader, _open_files

FMS_DOCUMENTS = 40_000


def gather(prefix: str, seq_len: int, size: int) -> Iterator[Any]:
    """The least that gives the same two tensors: one fancy index into a memmap, and two casts."""
    tokens = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r"))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[::seq_len]
    random = np.random.default_rng(0)
    while True:
        for chosen in random.permutation(len(windows))[len(windows) % size :].reshape(-1, size):
            rows = windows[chosen]
            yield {
                "input_ids": torch.from_numpy(rows[:, :-1].astype(np.int64)),
                "labels": torch.from_numpy(rows[:, 1:].astype(np.int64)),
            }


def fms_fsdp(prefix: str, seq_len: int, size: int) -> Iterator[Any]:
    """Its own pipeline, in one worker, on the same tokens as Arrow documents of 1,024."""
    sys.path.insert(0, os.environ["FMS_FSDP_CHECKOUT"])
    import pyarrow as pa
    from fms_fsdp.config import train_config
    from fms_fsdp.utils import dataloader_utils

    # Its table holds the class, where its reader needs an instance.
    dataloader_utils._handler_map["arrow"] = dataloader_utils.ArrowHandler()
    documents = np.fromfile(f"{prefix}.bin", np.uint16, FMS_DOCUMENTS * 1024).astype(np.uint32)
    schema = pa.schema([("tokens", pa.uint32())])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").mkdir()
        with pa.ipc.new_file(f"{folder}/text/0.arrow", schema) as file:
            for document in documents.reshape(-1, 1024):
                file.write(pa.record_batch([document], schema=schema))
        config = train_config(data_path=folder, datasets="text", weights="1", eos_token=VOCABULARY)
        config.seq_length, config.batch_size, config.checkpoint_interval = seq_len, size, 10**9
        config.ckpt_load_path = config.ckpt_save_path = f"{folder}/states"
        loader = iter(dataloader_utils.get_data_loader(config, 0, 1))
        # Until its buffer of 10,000 samples is full, it reads two for each that it gives.
        deque(islice(loader, 10_000 // size), 0)
        for inputs, labels in loader:
            yield {"input_ids": inputs, "labels": labels}


def batches_of(who: str, prefix: str, seq_len: int, size: int) -> Iterator[Any]:
    if who in ("gather", "fms-fsdp"):
        return (gather if who == "gather" else fms_fsdp)(prefix, seq_len, size)
    if who == "unmapped":
        _open_files._MOST_MAPPED_BYTES = 0
    options = {"num_workers": 2 * (who == "workers"), "document_boundaries": who == "documents"}
    return TokenLoader(prefix, seq_len, size, **options)


def main(who: str, prefix: str, seq_len: int, size: int, tokens: int) -> None:
    batches, count = batches_of(who, prefix, seq_len, size), tokens // (seq_len * size)
    deque(islice(batches, count // 4), 0)
    before = cpu_seconds([os.getpid()])
    (last,) = deque(islice(batches, count), 1)
    seconds = cpu_seconds([os.getpid()]) - before
    assert last["input_ids"].shape == (size, seq_len)
    assert torch.equal(last["input_ids"][:, 2:], last["labels"][:, 1:-1])
    print(json.dumps(count * seq_len * size / seconds))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
