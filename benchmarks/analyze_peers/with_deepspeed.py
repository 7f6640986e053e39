"""DeepSpeed's analyzers on one CPU rank, with the usual metrics written for torch batches.

python -m benchmarks.analyze_peers.with_deepspeed PREFIX LENGTH VOCABULARY DST
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")

import deepspeed
import numpy as np
import torch
from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer
from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset

Function = Callable[[torch.Tensor], torch.Tensor]

PER_SAMPLE, ACCUMULATED = "single_value_per_sample", "accumulate_value_over_samples"


@contextmanager
def one_rank() -> Iterator[None]:
    # Otherwise DeepSpeed compiles a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        yield
        torch.distributed.destroy_process_group()


def run_analyzer(
    dataset: Any, folder: str, functions: dict[str, Function], kind: str, distributed: bool
) -> None:
    options = {
        "batch_size": 1024,
        "metric_names": list(functions),
        "metric_functions": list(functions.values()),
        "metric_types": [kind] * len(functions),
        "save_path": folder,
    }
    if distributed:
        analyzer = data_analyzer.DistributedDataAnalyzer(dataset, device="cpu", **options)
    else:
        dtypes = [torch.int64] * len(functions)
        analyzer = data_analyzer.DataAnalyzer(dataset, metric_dtypes=dtypes, **options)
    analyzer.run_map_reduce()


def analyze(
    dataset: Any, folder: str, names: list[str], vocabulary: int, pad_id: int, distributed: bool
) -> None:
    """Count the tokens, then work out the metrics `names` from the counts."""

    def frequencies(batch: torch.Tensor) -> torch.Tensor:
        counts = torch.bincount(batch.view(-1), minlength=vocabulary)
        counts[pad_id] = 0
        return counts

    run_analyzer(dataset, folder, {"total_vocab_freq": frequencies}, ACCUMULATED, distributed)
    saved = MMapIndexedDataset(f"{folder}/total_vocab_freq/total_vocab_freq_metric_value", True)
    counts = np.maximum(saved[0].astype(np.int64), 1)
    table = torch.from_numpy(-np.log(counts / counts.sum()))
    weight = 10 ** (math.ceil(math.log10(len(dataset[0]) * table.max())) + 1)
    known: dict[str, Function] = {
        "seqlen": lambda batch: (batch != pad_id).sum(1),
        "vocab_rarity": lambda batch: (table[batch] * (batch != pad_id)).sum(1).long(),
        "seqlen_vocab_rarity": lambda b: known["seqlen"](b) * weight + known["vocab_rarity"](b),
    }
    run_analyzer(dataset, folder, {name: known[name] for name in names}, PER_SAMPLE, distributed)


class Rows:
    """A `.bin` of uint16 whose samples have one length."""

    def __init__(self, prefix: str, length: int) -> None:
        self._rows = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r")).reshape(-1, length)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, sample: int) -> Any:
        return self._rows[sample].astype(np.int64)


if __name__ == "__main__":
    prefix, length, vocabulary, destination = sys.argv[1:]
    with one_rank():
        analyze(Rows(prefix, int(length)), destination, ["vocab_rarity"], int(vocabulary), 0, True)
