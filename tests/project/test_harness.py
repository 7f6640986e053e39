"""The benchmark harness measures what it says."""

import sys

import pytest

from benchmarks.harness import Contender, compare, report

# Two children hold 60 MB each at the same time.
HOLD_MEMORY = f"""
for child in 1 2; do
  {sys.executable} -c 'import time; held = b"x" * 60_000_000; time.sleep(1.5)' &
done
wait
"""


def test_memory_is_summed_over_all_processes():
    contender = Contender("pair", HOLD_MEMORY, check=lambda stdout: None)
    result = compare([contender], rounds=1, warm_up=False)["pair"]
    assert 120 <= result.peak_pss_mb <= result.peak_rss_mb < 200
    assert result.seconds[0] >= 1.5
    assert result.cpu_seconds[0] > 0


def test_contenders_alternate_and_every_output_is_checked_and_removed(tmp_path, capsys):
    seen, output = [], tmp_path / "output"
    contenders = [
        Contender(name, f"mkdir {output} && printf {name}", check=seen.append, outputs=[output])
        for name in "ab"
    ]
    results = compare(contenders, rounds=2)
    assert "".join(seen) == "abbaab"
    assert results["a"].stdout == ["a", "a"]
    assert not output.exists()
    report("Work", results, baseline="a")
    assert "| Work | Seconds | Time / a |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"), [("echo why >&2; exit 3", "exited with 3:\nwhy"), ("true", "wrong")]
)
def test_a_failed_or_wrong_run_is_never_timed(command, message):
    with pytest.raises(RuntimeError, match=message):
        compare([Contender("bad", command, check=lambda stdout: stdout == "right")])


@pytest.fixture(autouse=True)
def _no_sync(monkeypatch):
    """A real one would wait for every other test's files."""
    monkeypatch.setattr("os.sync", lambda: None)
