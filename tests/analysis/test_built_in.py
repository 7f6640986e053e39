import json
import os
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardmill_workers.analysis.ranking import Ranking
from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.analysis.summary import summarize
from shardmill_workers.errors import ShardmillError, UsageError
from tests.analysis.reference import ALL, assert_built_in, assert_ranked, expected_values
from tests.support.datasets import (
    folder_bytes,
    random_sequences,
    write_dataset,
    write_flat,
    write_sharded,
)
from tests.support.jobs import run, shardmill

with_fixtures = settings(
    deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def analyze(source, destination, metrics=ALL, **options):
    return run(
        AnalyzeRequest(source=source, destination=str(destination), metrics=metrics, **options)
    )


@settings(with_fixtures, max_examples=12)
@given(
    count=st.integers(2, 40),
    seed=st.integers(0, 99),
    pad_id=st.sampled_from([None, 0, 7, 9999]),
    seq_len=st.sampled_from([None, None, 1, 5, 33]),
    vocab_size=st.sampled_from([None, 512]),
)
def test_metrics_match_their_formulas(
    tmp_path_factory, tiny_blocks, count, seed, pad_id, seq_len, vocab_size
):
    folder = tmp_path_factory.mktemp("formulas")
    rows = [*random_sequences(count, seed=seed, shortest=0), np.arange(70), []]
    source = write_sharded(folder / "d", rows, [1, count // 2, count // 2])
    options = {"pad_id": pad_id, "vocab_size": vocab_size}
    analyze(source, folder / "out", seq_len=seq_len, **options)
    if seq_len:
        stream = np.concatenate(rows)
        rows = [stream[at : at + seq_len] for at in range(0, len(stream) - seq_len, seq_len)]
    assert_built_in(folder / "out", rows, **options)


@pytest.mark.parametrize(
    ("dtype", "code", "pad_id"),
    [("int32", 4, -100), ("uint16", 6, 65_535), ("uint32", 7, 3), ("uint64", 8, 1 << 40)],
)
def test_each_dtype_with_padding(tmp_path, dtype, code, pad_id):
    rows = [np.append(row, [pad_id] * (40 - len(row))).astype(int) for row in random_sequences(50)]
    source = write_dataset(tmp_path / "d", rows, dtype=dtype, code=code)
    analyze(source, tmp_path / "out", pad_id=pad_id, vocab_size=300)
    assert_built_in(tmp_path / "out", rows, pad_id=pad_id, vocab_size=300)


def test_one_token_and_nothing_but_padding(tmp_path):
    source = write_dataset(tmp_path / "d", [[0]])
    for pad_id in (None, 0):
        analyze(source, tmp_path / "out", pad_id=pad_id, overwrite=True)
        assert_built_in(tmp_path / "out", [[0]], pad_id=pad_id)


def test_metrics_share_their_reads(tmp_path):
    source = write_flat(tmp_path / "d", np.arange(12_000_000) % 99, [100_000] * 120)

    def passes(metrics):
        result = analyze(source, tmp_path / "out", metrics, overwrite=True)
        return round(result["stats"]["bytes_read"] / 24e6)

    assert [passes("seqlen"), passes("seqlen,total_vocab_freq"), passes(ALL)] == [0, 1, 2]


def test_the_command_gives_the_same_files_with_any_workers(tmp_path):
    random = np.random.default_rng(0)
    sizes = random.integers(1, 400, 100_000)
    source = write_flat(tmp_path / "d", random.integers(0, 999, sizes.sum(), np.uint16), sizes)
    shown = shardmill("analyze", source, tmp_path / "one", "--metrics", ALL, "--workers", 1)
    job = shardmill("analyze", source, tmp_path / "3", "--metrics", ALL, "--workers", 3, "--json")
    assert folder_bytes(tmp_path / "one") == folder_bytes(tmp_path / "3") != {}
    seqlen = json.loads(job.stdout)["result"]["metrics"]["seqlen"]
    assert seqlen["mean"] == pytest.approx(sizes.mean())
    assert "seqlen: 100,000 samples, from 1 to 399" in shown.stdout
    assert f"{(sizes <= 20).sum():,}" in next(
        line for line in shown.stdout.splitlines() if " 1 to 20 |" in line
    )
    assert f"{tmp_path}/one/seqlen/seqlen_index_to_metric" in shown.stdout


def test_the_record_names_the_data_and_its_numbering(tmp_path):
    source = write_flat(tmp_path / "d", np.arange(100), [60, 40])
    result = analyze(source, tmp_path / "out", "seqlen,vocab_rarity", seq_len=10)
    record = json.loads((tmp_path / "out" / "analysis.json").read_text())
    assert record["samples"] == {"numbering": "windows", "seq_len": 10, "count": 9}
    assert record["dataset"] == result["dataset"]
    assert sorted(os.listdir(tmp_path / "out")) == ["analysis.json", "seqlen", "vocab_rarity"]
    assert "seqlen is constant: it is 10 for all 9 samples" in result["warnings"][0]


def test_a_metric_that_varies_gives_no_warning(tmp_path):
    rows = random_sequences(300)
    result = analyze(write_dataset(tmp_path / "d", rows), tmp_path / "out", "seqlen_vocab_rarity")
    assert result["warnings"] == []
    values = expected_values(rows)["seqlen_vocab_rarity"]
    assert len(set(values)) >= 200, "percentile rows are merged only from 200 values on"
    assert_ranked(tmp_path / "out", "seqlen_vocab_rarity", values)


integers = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**58)


@settings(with_fixtures, max_examples=200)
@given(values=st.lists(integers, min_size=1, max_size=40))
def test_ranking_and_summary_of_any_values(tiny_blocks, values):
    ranking = Ranking(len(values), min(values), max(values))
    ranking.place(0, np.array(values[:5], np.int64))
    ranking.place(5, np.array(values[5:], np.int64))
    ranking.sort()
    order = sorted(range(len(values)), key=values.__getitem__)
    assert np.concatenate(list(ranking.ids())).tolist() == order
    distinct, edges = ranking.groups()
    assert np.repeat(distinct, np.diff(edges)).tolist() == sorted(values)
    summary = summarize(distinct, edges)
    assert summary["percentiles"]["50"] == sorted(values)[(len(values) - 1) // 2]
    bins = summary["histogram"]["edges"]
    assert summary["histogram"]["counts"] == [
        sum(bins[at] <= value < bins[at + 1] for value in values) for at in range(len(bins) - 1)
    ]
    assert sum(summary["histogram"]["counts"]) == len(values)


def test_ids_stay_exact_past_2_to_the_24(tmp_path):
    count = 2**24 + 5
    tokens = (np.arange(count + 1, dtype=np.uint32) % 2).astype(np.uint8)
    source = write_flat(tmp_path / "d", tokens, [count + 1], "uint8")
    analyze(source, tmp_path / "out", "seqlen", seq_len=1, pad_id=0)
    ids = np.fromfile(tmp_path / "out/seqlen/seqlen_index_to_sample.bin", np.uint32)
    assert np.array_equal(ids[: count // 2 + 1], np.arange(0, count, 2))
    assert np.array_equal(ids[count // 2 + 1 :], np.arange(1, count, 2))
    for file in tmp_path.glob("out/*/*"):
        file.unlink()  # 400 MB


def wrong_size(source):
    with open(f"{source}.idx", "r+b") as index:
        index.seek(34 + 4 * 18_000)
        index.write(struct.pack("<i", 3))


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (wrong_size, {}, r"d\.idx does not match .*d\.bin: sequence 18,000 has 3 tokens"),
        (wrong_size, {"seq_len": 8}, "sequence 18,000"),
        (lambda d: os.truncate(f"{d}.bin", 1000), {}, "cut short"),
        (lambda d: os.truncate(f"{d}.idx", 1000), {}, "cut short"),
        (lambda d: os.remove(f"{d}.bin"), {}, r"d\.bin does not exist"),
        (lambda d: write_flat(d, [], []), {}, "is empty"),
        (lambda d: write_flat(d, [], [0, 0]), {}, "is empty"),
        (lambda d: write_dataset(d, [[1], [2, -5]], dtype="int32"), {}, "sample 1 .* token -5"),
        (lambda d: write_dataset(d, [[1 << 40]], dtype="int64"), {}, "sample 0 has the token"),
        (None, {"vocab_size": 50}, "sample 25 has the token 50.*raise --vocab-size"),
        (None, {"seq_len": 400_000}, "shorter than one window"),
        (None, {"metrics": "seqlen,rarity"}, "unknown metric 'rarity'; use one of seqlen"),
    ],
)
def test_bad_input_fails_with_its_cause_and_publishes_nothing(tmp_path, spoil, options, message):
    source = write_flat(tmp_path / "data" / "d", np.arange(400_000) % 100, [2] * 200_000)
    if spoil:
        spoil(source)
    with pytest.raises(ShardmillError, match=message):
        analyze(source, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["data"]


def test_the_destination_never_replaces_the_dataset(tmp_path):
    source = write_dataset(tmp_path / "data" / "d", [[1, 2]])
    (tmp_path / "link").symlink_to(tmp_path / "data")
    before = folder_bytes(tmp_path / "data")
    for destination in (tmp_path, tmp_path / "data", tmp_path / "link"):
        with pytest.raises(UsageError, match="holds the dataset"):
            analyze(source, destination, overwrite=True)
    assert folder_bytes(tmp_path / "data") == before


@pytest.mark.parametrize(
    "flags", [("--metrics", "nope"), ("--metrics", "../x"), ("--metrics", ","), ("--seq-len", 0)]
)
def test_a_wrong_call_exits_with_2(tmp_path, flags):
    done = shardmill("analyze", write_dataset(tmp_path / "d", [[1]]), tmp_path / "out", *flags)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
