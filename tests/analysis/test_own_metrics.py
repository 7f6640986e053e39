import asyncio
import os
from collections import namedtuple

import numpy as np
import pytest
import torch

from shardmill.analysis import Metric, analyze
from shardmill_workers.errors import ShardmillError, UsageError
from tests.analysis.reference import ALL, assert_built_in, assert_ranked, assert_summed
from tests.support.datasets import folder_bytes, random_sequences, write_dataset
from tests.support.jobs import shardmill

SUM = "accumulate_value_over_samples"
MATRIX = np.array(random_sequences(50, longest=6, shortest=6))
Pair = namedtuple("Pair", "tokens label")


@pytest.fixture
def source(tmp_path):
    return write_dataset(tmp_path / "data" / "d", MATRIX)


def test_both_kinds_on_ragged_sequences(tmp_path, tiny_blocks):
    rows = [*random_sequences(80, shortest=0), np.arange(100)]
    metrics = [
        Metric("signed", lambda batch: (batch.sum(1) - 500).to(torch.int32)),
        Metric("wide", lambda batch: batch.sum(1, keepdims=True) << 48, arrays="numpy"),
        Metric("parity", lambda batch: torch.bincount(batch.flatten() % 2, minlength=2), SUM),
        Metric("negative", lambda batch: -batch.sum(), SUM, arrays="numpy"),
        ALL,
    ]
    out = tmp_path / "out"
    result = analyze(write_dataset(tmp_path / "d", rows), out, metrics, workers=1, batch_size=2)
    sums, stream = [int(row.sum()) for row in rows], np.concatenate(rows)
    assert_ranked(out, "signed", [total - 500 for total in sums])
    assert_ranked(out, "wide", [total << 48 for total in sums])
    assert_summed(out, "parity", np.bincount(stream % 2))
    assert_summed(out, "negative", [-stream.sum()])
    assert_built_in(out, rows)
    assert result["metrics"]["parity"]["total"] == len(stream)


@pytest.mark.parametrize(
    ("dataset", "tokens_of", "options"),
    [
        (MATRIX, lambda batch: batch, {}),
        (torch.from_numpy(MATRIX), lambda batch: batch, {}),
        ([{"text": row, "id": "x"} for row in MATRIX], lambda batch: batch["text"], {}),
        ([{"ids": row} for row in MATRIX], lambda batch: batch["ids"], {"tokens_key": "ids"}),
        ([(row, 1.5) for row in MATRIX], lambda batch: batch[0], {}),
        ([Pair(row, 1) for row in MATRIX], lambda batch: batch.tokens, {}),
        (MATRIX.tolist(), lambda batch: batch, {"collate_fn": torch.tensor}),
    ],
)
@pytest.mark.filterwarnings("ignore:seqlen is constant")
def test_map_style_datasets(tmp_path, dataset, tokens_of, options):
    def highest(batch):
        return tokens_of(batch).max(dim=1).values

    lowest = Metric("lowest", lambda batch: tokens_of(batch).min(axis=1), arrays="numpy")
    analyze(dataset, tmp_path, [highest, lowest, ALL], batch_size=30, workers=1, **options)
    assert_ranked(tmp_path, "highest", MATRIX.max(1).tolist())
    assert_ranked(tmp_path, "lowest", MATRIX.min(1).tolist())
    assert_built_in(tmp_path, MATRIX)


def test_numpys_numbers_are_options_and_a_text_is_no_flag(tmp_path, source):
    out, options = tmp_path / "out", {"seq_len": np.int64(5), "pad_id": np.uint16(0), "workers": 1}
    assert analyze(source, out, **options)["samples"]["seq_len"] == 5
    before = folder_bytes(out)
    with pytest.raises(UsageError, match="overwrite must be bool"):
        analyze(source, out, "vocab_rarity", overwrite="false", workers=1)
    assert folder_bytes(out) == before


def test_closures_run_in_forked_workers_with_the_same_result(tmp_path):
    weights = torch.arange(300)
    (torch.ones(512, 512) @ torch.ones(512, 512)).sum()  # starts torch's threads

    def weighted(batch):
        (tmp_path / "processes" / str(os.getpid())).touch()
        return weights[batch].sum(1) + int(torch.zeros(1 << 20).sum())

    (tmp_path / "processes").mkdir()
    analyze(MATRIX, tmp_path / "forked", [weighted], batch_size=5, workers=2)
    assert str(os.getpid()) not in os.listdir(tmp_path / "processes")
    analyze(MATRIX, tmp_path / "here", [weighted], batch_size=5, workers=1)
    assert_ranked(tmp_path / "forked", "weighted", MATRIX.sum(1).tolist())
    assert folder_bytes(tmp_path / "forked") == folder_bytes(tmp_path / "here")


def test_inside_a_running_event_loop_with_a_warning(source, tmp_path):
    async def notebook():
        return analyze(source, tmp_path / "out", "seqlen")

    with pytest.warns(UserWarning, match="seqlen is constant"):
        assert asyncio.run(notebook())["metrics"]["seqlen"]["max"] == 6


def fails_on_sample_25(batch):
    if MATRIX[25].tolist() in batch.tolist():
        raise KeyError("no such word")
    return batch[:, 0]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (Metric("m", fails_on_sample_25), r"m failed on samples 20 to 29: KeyError.*own_metrics"),
        (Metric("m", lambda batch: exit(3)), r"m failed on samples .?0 to .?9: SystemExit"),
        (Metric("m", lambda batch: batch), r"shape \(10, 6\) for samples .?0 to .?9"),
        (Metric("m", lambda batch: batch.sum()), r"shape \(\) for samples .?0 to .?9"),
        (Metric("m", lambda batch: batch[1:, 0]), r"shape \(9,\)"),
        (Metric("m", lambda batch: batch[:, 0].bfloat16()), r"floats for samples .?0 to .?9"),
        (Metric("m", lambda batch: batch[:, 0] * torch.nan), r"NaN for samples .?0 to .?9"),
        (Metric("m", lambda batch: batch.double().sum(), SUM), r"floats for samples .?0 to .?9"),
        (Metric("m", lambda batch: None), "type NoneType"),
        (Metric("m", lambda batch: np.full(10, 2**63, np.uint64)), "signed 64-bit"),
        (Metric("m", lambda batch: batch.flatten().bincount(), SUM), "one shape for all"),
        (Metric("m", lambda batch: batch[:0, 0], SUM), "at least one entry"),
        (Metric("m", lambda batch: torch.tensor([2**62]), SUM), "does not fit 64 bits"),
    ],
)
@pytest.mark.parametrize("indexed", [True, False])
def test_a_bad_metric_is_named_and_publishes_nothing(tmp_path, source, metric, message, indexed):
    with pytest.raises(ShardmillError, match=message):
        analyze(source if indexed else MATRIX, tmp_path / "out", metric, batch_size=10, workers=1)
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    ("dataset", "metrics", "options", "error", "message"),
    [
        ([], "seqlen", {}, ShardmillError, "is empty"),
        (iter([1]), "seqlen", {}, UsageError, "len"),
        (MATRIX, "seqlen", {"seq_len": 4}, UsageError, "its own samples"),
        (MATRIX, [lambda batch: batch], {}, UsageError, "pass Metric"),
        (MATRIX, ["seqlen", Metric("seqlen", len)], {}, UsageError, "two metrics"),
        (MATRIX / 2, "seqlen", {}, ShardmillError, "found float64 in samples 0 to 49"),
        ([{"x": [1]}], "seqlen", {}, ShardmillError, "only the keys x; name one as tokens_key"),
        ([np.arange(2), np.arange(3)], [Metric("m", len)], {}, ShardmillError, "collate_fn"),
        ({0: [1], 5: [2]}, "seqlen", {}, ShardmillError, "dataset failed on samples 0 to 1"),
    ],
)
def test_wrong_calls(tmp_path, dataset, metrics, options, error, message):
    with pytest.raises(error, match=message):
        analyze(dataset, tmp_path / "out", metrics, workers=1, **options)


PLUG_IN = """
import numpy as np
from shardmill.analysis import Metric

distinct = Metric("any", lambda batch: np.array([len(set(row)) for row in batch]), arrays="numpy")
"""


def test_the_command_finds_metrics_by_entry_point(tmp_path, source):
    info = tmp_path / "site" / "our_metrics-1.0.dist-info"
    info.mkdir(parents=True)
    (info.parent / "our_metrics.py").write_text(PLUG_IN)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: our-metrics\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[shardmill.metrics]\ndistinct = our_metrics:distinct\nbroken = our_metrics:missing\n"
    )
    env = {**os.environ, "PYTHONPATH": str(info.parent)}
    done = shardmill("analyze", source, tmp_path / "out", "--metrics", "distinct", env=env)
    assert done.returncode == 0, done.stderr
    assert_ranked(tmp_path / "out", "distinct", [len(set(row)) for row in MATRIX])
    failed = shardmill("analyze", source, tmp_path / "other", "--metrics", "broken", env=env)
    assert failed.returncode == 1
    assert "metric broken (our_metrics:missing) does not load" in failed.stderr
