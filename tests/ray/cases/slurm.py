"""The Slurm recipe, with real Ray and a stand-in for `srun`.

On one node only: while Ray is held to loopback, `ray start --address` refuses to add another.
"""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.ray.isolation import REPOSITORY
from tests.support.checkpoints import assert_universal_is_true, source
from tests.support.daemon import wait_until

CASE = "z2-plain-dp3"
RECIPE = REPOSITORY / "deploy/slurm/resume.sbatch"
SRUN = """#!/bin/bash
[[ $1 == --* ]] || exec "$@"
echo "srun failed: $*" >&2
exit 1
"""


@pytest.fixture
def start(tmp_path):
    """Runs the recipe on `tmp_path / "a run"`, with a training command that prints its setting."""
    (srun := tmp_path / "srun").write_text(SRUN)
    srun.chmod(0o755)

    def run(nodes=1):
        variables = {
            "PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath]),
            "SLURM_SUBMIT_DIR": str(RECIPE.parent),
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURMD_NODENAME": "127.0.0.1",
            "RAY_START_OPTIONS": "--num-cpus 1",
        }
        command = [RECIPE, tmp_path / "a run", "printenv", "LOAD_UNIVERSAL"]
        before = set(psutil.pids())
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        wait_until(lambda: set(psutil.pids()) <= before, "Ray to stop")
        return done

    return run


def test_a_requeued_job_converts_once_and_then_trains(start, tmp_path):
    assert start().stdout == "false\n"
    shutil.copytree(source(CASE), tmp_path / "a run")
    done = start()
    assert done.stdout.endswith("\ntrue\n"), done.stderr
    assert_universal_is_true(tmp_path / "a run/global_step3_universal", CASE)
    assert start().stdout == "true\n"


def test_nothing_trains_if_the_other_nodes_do_not_start(start, tmp_path):
    shutil.copytree(source(CASE), tmp_path / "a run")
    done = start(nodes=4)
    assert (done.returncode, done.stdout) == (1, "")
    for part in ("--nodes=3", "--exclude=127.0.0.1", "ray start --address 127.0.0.1:6379"):
        assert part in done.stderr
    assert "Ray did not start on every node" in done.stderr
