import pytest

from shardmill_workers.analysis import builtin, ranking, samples


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes a small dataset cross every kind of boundary, in jobs that run in this process."""
    monkeypatch.setattr(samples, "_TASK_TOKENS", 400)
    monkeypatch.setattr(samples, "_READ_TOKENS", 32)
    monkeypatch.setattr(samples, "_INDEX_ENTRIES", 5)
    monkeypatch.setattr(builtin, "_SUM_TOKENS", 8)
    monkeypatch.setattr(builtin, "_COUNT_TOKENS", 16)
    monkeypatch.setattr(ranking, "_BLOCK", 7)
