import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "resume_on_more_ranks.py"


@pytest.mark.timeout(900)
def test_a_killed_run_resumes_on_three_ranks_as_if_unbroken(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = done.stdout.partition("unbroken run\n")[2].partition("\n\n")[0]
    steps, ranks, batches, losses, wanted_batches, wanted_losses = zip(
        *map(str.split, table.splitlines()), strict=True
    )
    assert list(map(int, steps)) == [*range(1, 12), *range(9, 16)]
    assert "".join(ranks) == "2" * 11 + "3" * 7
    assert batches == wanted_batches and len(set(batches)) == 15
    assert list(map(float, losses)) == pytest.approx(list(map(float, wanted_losses)), rel=1e-5)
    assert float(losses[-1]) < float(losses[0]) - 0.5
