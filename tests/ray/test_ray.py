"""Runs each file of cases/ in a pytest of its own, in a network namespace that has only loopback.

To run some cases alone: python -m tests.ray.isolation pytest tests/ray/cases/jobs.py -k killed
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ray.isolation import can_isolate, isolated
from tests.support.jobs import shardmill

CASES = sorted(
    set((Path(__file__).parent / "cases").glob("*.py"))
    - {Path(__file__).parent / "cases/conftest.py"}
)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cases", CASES, ids=lambda file: file.stem)
def test_in_isolation(cases, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed")
    if not can_isolate():
        pytest.skip("cannot make a network namespace (needs unshare, ip, and the right to)")
    options = [
        "-q",
        "-rs",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        tmp_path / "cases",
    ]
    with isolated([sys.executable, "-m", "pytest", *options, cases]) as arguments:
        done = subprocess.run(**arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "http://127.0.0.1:1", "127.0.0.1", ":x"])
def test_an_address_of_another_form_is_a_wrong_call(address, tmp_path):
    pytest.importorskip("ray")
    done = shardmill("inspect", tmp_path, "--engine", "ray", "--ray-address", address)
    assert done.returncode == 2
    assert "HOST:PORT" in done.stderr


@pytest.mark.parametrize("command", [["inspect", "."], ["serve", "--port", "0"]])
def test_a_missing_extra_is_named(command, tmp_path):
    without_ray = "import sys; sys.modules['ray'] = None; import shardmill.cli.main as m; m.main()"
    done = subprocess.run(
        [sys.executable, "-c", without_ray, *command, "--engine", "ray"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 2
    assert "pip install '.[ray]'" in done.stderr
    assert "Traceback" not in done.stderr
