from types import SimpleNamespace

import pytest

from shardmill_workers.pipeline import progress


def test_the_rate_is_that_of_the_last_seconds_and_a_stalled_job_has_none(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    moving = progress.Progress()
    moving.begin("copy", "bytes", 10_000, done=1000)
    for units in [300] * 10 + [100] * 10:
        clock.now += 1
        moving.advance(units, {"files": 1})
    seen = moving.snapshot()
    assert (seen["done"], seen["counters"]) == (5000, {"files": 20})
    assert (seen["rate"], seen["eta_seconds"]) == pytest.approx((100, 50))
    clock.now += 20
    assert (moving.snapshot()["rate"], moving.snapshot()["eta_seconds"]) == (0, None)
