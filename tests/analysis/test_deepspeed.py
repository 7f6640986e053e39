"""DeepSpeed itself judges the files."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from shardmill_workers.analysis.request import AnalyzeRequest
from tests.analysis.reference import expected_values
from tests.support.datasets import folder_bytes, random_sequences, write_dataset
from tests.support.jobs import run

METRICS = "vocab_rarity,seqlen,total_vocab_freq,seqlen_vocab_rarity"


def analyze(prefix, rows, destination):
    """Return the arguments of a sampler on the printed config, with a shorter schedule."""
    source, out = write_dataset(prefix, rows), str(destination)
    request = AnalyzeRequest(
        source=source, destination=out, metrics=METRICS, pad_id=0, vocab_size=300
    )
    config = run(request)["deepspeed_config"]
    curriculum = config["data_efficiency"]["data_sampling"]["curriculum_learning"]
    for metric in curriculum["curriculum_metrics"].values():
        metric["schedule_config"]["total_curriculum_step"] = 40
    return config, len(rows)


def without_last_boundary(index):
    """DataAnalyzer's merged indexes end `0, n, n`, where its other ones end `0, n`."""
    sequences, boundaries = struct.unpack_from("<QQ", index, 18)
    if boundaries == 2:
        return index
    assert index[-24:] == struct.pack("<3q", 0, sequences, sequences)
    return index[:26] + struct.pack("<Q", 2) + index[34:-8]


# One test, because starting DeepSpeed takes most of its time.
@pytest.mark.slow
def test_deepspeed_writes_the_same_files_and_draws_a_curriculum_from_ours(tmp_path):
    rows = [np.pad(row, (0, 24 - len(row))) for row in random_sequences(600, longest=24)]
    configs = {
        "percentile": analyze(tmp_path / "data", rows, tmp_path / "ours"),
        "value": analyze(tmp_path / "small", rows[:60], tmp_path / "ours-small"),
    }
    ours = folder_bytes(tmp_path / "ours")
    del ours["analysis.json"]
    (tmp_path / "configs.json").write_text(json.dumps(configs))
    judge = [sys.executable, "-m", "tests.analysis.deepspeed_judge", tmp_path]
    done = subprocess.run(judge, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    assert len(ours) == 26
    assert folder_bytes(tmp_path / "DistributedDataAnalyzer") == ours
    theirs = folder_bytes(tmp_path / "DataAnalyzer")
    for name, data in ours.items():
        assert (without_last_boundary if name.endswith(".idx") else bytes)(theirs[name]) == data

    drawn = json.loads((tmp_path / "drawn.json").read_text())
    for kind, count, first_share in (("percentile", 600, 10), ("value", 60, 40)):
        rarities = np.array(expected_values(rows[:count], 0, 300)["vocab_rarity"])
        batches = rarities[np.array(drawn[kind])]
        assert batches.shape == (60, 4)
        assert batches[:2].max() <= np.percentile(rarities, first_share)
        assert batches[40:].max() >= np.percentile(rarities, 85)
