import json

import numpy as np
import pytest

from shardmill import ShardmillError
from shardmill.analysis import Metric, analyze
from shardmill.loader import Curriculum
from tests.loader.support import LENGTH, counting, first_numbers
from tests.support.files import upload

HARDNESS = np.arange(1000) * 37 % 200 - 50


def rank(data, folder, seq_len=LENGTH):
    metric = Metric("hard", lambda batch: HARDNESS[batch[:, 0] // LENGTH], arrays="numpy")
    analyze(data, folder, [metric, "total_vocab_freq"], seq_len=seq_len, workers=1)
    return folder


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    data = counting(folder / "d", 1000)
    return data, rank(data, folder / "analysis")


@pytest.mark.parametrize(("by", "low", "high"), [("percentile", 20, 100), ("value", -11, 149)])
def test_difficulty_follows_the_schedule_and_no_sample_is_wasted(ranked, by, low, high):
    data, analysis = ranked
    curriculum = Curriculum(analysis, "hard", {100: low, 600: high}, by=by)
    drawn = first_numbers(data, 2000, curriculum=curriculum)
    limits = np.interp(np.arange(2000), [100, 600], [-11, 149])
    assert (HARDNESS[drawn] <= np.ceil(limits)).all()
    for start in range(0, 700, 100):
        assert HARDNESS[drawn[start : start + 100]].max() >= limits[start] - 5
    assert sorted(drawn[:1000]) == sorted(drawn[1000:]) == list(range(1000))


@pytest.mark.parametrize(("by", "level"), [("percentile", 0), ("value", -1e30)])
def test_batches_are_full_however_few_are_admitted(ranked, by, level):
    data, analysis = ranked
    drawn = first_numbers(
        data, 20, curriculum=Curriculum(analysis, "hard", {0: level, 20: level, 21: 100}, by=by)
    )
    assert sorted(drawn) == sorted([0, 200, 400, 600, 800] * 4)


def test_a_schedule_that_never_admits_everything(ranked, caplog):
    data, analysis = ranked
    first_numbers(data, 1, curriculum=Curriculum(analysis, "hard", {0: 5, 9: 100}))
    assert caplog.text == ""
    first_numbers(data, 1, curriculum=Curriculum(analysis, "hard", {0: 0.05, 9: 1.0}))
    assert "percentile 1 of hard, so it only ever draws 10 of 1000 windows; 100" in caplog.text
    with pytest.raises(ValueError, match="admits nothing: its values are from -50 to 149"):
        first_numbers(data, 1, curriculum=Curriculum(analysis, "hard", {0: -51}, by="value"))


def test_an_analysis_on_a_blob_store(ranked, s3_url):
    data, analysis = ranked
    here, there = (
        first_numbers(data, 300, curriculum=Curriculum(place, "hard", {0: 5, 200: 80}))
        for place in (analysis, upload(analysis, s3_url))
    )
    assert here == there


def test_an_analysis_of_other_samples_is_refused(ranked, tmp_path):
    data, analysis = ranked
    other = counting(tmp_path / "other", 1000, first=1)
    broken = rank(data, tmp_path / "broken")
    record = json.loads((broken / "analysis.json").read_text())
    (broken / "analysis.json").write_text(json.dumps({**record, "samples": None}))
    with pytest.warns(UserWarning, match="constant"):
        by_sequence = rank(data, tmp_path / "sequences", None)
    for source, folder, metric, message in [
        (other, analysis, "hard", "analysis of other data: d, with the fingerprint"),
        (data, rank(data, tmp_path / "8", 8), "hard", "windows of 8 tokens.*--seq-len 4"),
        (data, by_sequence, "hard", "numbers sequences"),
        (data, analysis, "total_vocab_freq", "it has hard"),
        (data, tmp_path, "hard", "has no analysis.json"),
        (data, broken, "hard", "analysis.json is damaged"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            first_numbers(source, 1, curriculum=Curriculum(folder, metric, {0: 5}))


@pytest.mark.parametrize("schedule", [{}, [5], {0: 50, 9: 40}, {0: 101}, {-1: 5}, {0: np.nan}])
def test_a_wrong_schedule(schedule):
    with pytest.raises(ValueError):
        Curriculum("analysis", "hard", schedule)
