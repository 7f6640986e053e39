"""Lets DeepSpeed analyze a dataset, and draw curricula from shardmill's output.

python -m tests.analysis.deepspeed_judge FOLDER, which holds `data` and `configs.json`.
"""

import json
import sys
from itertools import islice
from pathlib import Path

from benchmarks.analyze_peers import with_deepspeed

LENGTH, VOCABULARY, PAD_ID = 24, 300, 0


def draw(config, samples):
    import torch
    from deepspeed.runtime.data_pipeline.config import get_data_efficiency_config
    from deepspeed.runtime.data_pipeline.data_sampling.data_sampler import DeepSpeedDataSampler

    parsed, world = get_data_efficiency_config(config), torch.distributed.group.WORLD
    return list(islice(DeepSpeedDataSampler(parsed, samples, 4, 0, 1, world, 1, 0), 60))


def main(folder):
    dataset = with_deepspeed.Rows(f"{folder}/data", LENGTH)
    names = ["seqlen", "vocab_rarity", "seqlen_vocab_rarity"]
    with with_deepspeed.one_rank():
        for name, distributed in (("DataAnalyzer", False), ("DistributedDataAnalyzer", True)):
            out = f"{folder}/{name}"
            with_deepspeed.analyze(dataset, out, names, VOCABULARY, PAD_ID, distributed)
        configs = json.loads((folder / "configs.json").read_text())
        drawn = {name: draw(*arguments) for name, arguments in configs.items()}
    (folder / "drawn.json").write_text(json.dumps(drawn))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
