import json
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from tests.corpus.samples import json_lines, texts
from tests.support.jobs import shardmill

pytestmark = pytest.mark.slow


def must(*arguments):
    done = shardmill(*arguments)
    assert done.returncode == 0, done.stderr


def train(folder, name, ranks, killed_at=0, resume=()):
    """For each step: the rows of all ranks, the loss, and the validation loss."""
    arguments = [folder / "c", folder / name, ranks, folder / f"{name}-log", killed_at, *resume]
    done = subprocess.run(
        [sys.executable, "-m", "tests.examples.trainer_ranks", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode == (-signal.SIGKILL if killed_at else 0), done.stderr[-6000:]
    rows, losses = defaultdict(list), {}
    for rank in range(ranks):
        for entry in map(json.loads, (folder / f"{name}-log.{rank}").read_text().splitlines()):
            if "rows" in entry:
                rows[entry["step"]] += entry["rows"]
            losses |= {
                (key, entry["step"]): entry[key] for key in entry.keys() & {"loss", "eval_loss"}
            }
    return rows, losses


@pytest.mark.timeout(900)
def test_a_killed_trainer_run_resumes_on_three_ranks_as_if_unbroken(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<end>": 256}
    Tokenizer(models.BPE(vocabulary, [], byte_fallback=True)).save(str(tmp_path / "bytes.json"))
    (tmp_path / "text.jsonl").write_bytes(json_lines(texts(300, words=8)))
    flags = "--tokenizer", tmp_path / "bytes.json", "--append-eod", "--eod-id", 256
    must("preprocess", tmp_path / "text.jsonl", tmp_path / "c", *flags, "--holdout", "valid=0.1")

    rows, losses = train(tmp_path, "unbroken", 2)
    assert len({tuple(row) for some in rows.values() for row in some}) == 8 * 12
    assert losses["eval_loss", 8] < losses["eval_loss", 4] - 0.1
    assert max(train(tmp_path, "killed", 2, killed_at=6)[0]) == 6
    bundle = tmp_path / "on-three"
    must(
        "convert",
        tmp_path / "killed/checkpoint-4",
        bundle,
        "--format",
        "zero",
        "--dp",
        3,
        "--bundle",
    )
    resumed_rows, resumed_losses = train(tmp_path, "resumed", 3, resume=[bundle])
    assert resumed_rows == {step: rows[step] for step in range(5, 9)}
    later = {key: loss for key, loss in losses.items() if key[1] > 4}
    assert len(later) == 5 and resumed_losses == pytest.approx(later, rel=1e-5)
