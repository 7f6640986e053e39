"""The conformance suite, on the private cluster that the engine starts when it is given none."""

import ipaddress
import os

import psutil
import pytest

from shardmill_workers.engines.ray_engine import RayEngine
from tests.engines.conformance import *  # noqa: F403
from tests.ray import tasks
from tests.ray.tasks import call, ignore_progress
from tests.support.jobs import shardmill, until


@pytest.fixture(scope="module")
def engine(wait):
    before = set(psutil.pids())  # the namespace holds this test's processes alone
    started = wait(RayEngine(2).__aenter__())
    yield started
    wait(started.__aexit__())
    wait(until(lambda: set(psutil.pids()) <= before))
    assert not [name for name in os.listdir(os.environ["RAY_TMPDIR"]) if name.startswith("ray-")]


def test_the_cluster_is_private_and_tasks_keep_the_users_home(engine, wait):
    def read(name):
        return wait(engine.run(call(tasks.read_variable, name), ignore_progress)).result

    assert read("HOME") == os.environ["HOME"]
    assert read("RAY_AUTH_MODE") == "token"
    listening = [c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
    assert listening
    for address in listening:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_an_unreachable_cluster_is_named(tmp_path):
    done = shardmill("inspect", tmp_path, "--engine", "ray", "--ray-address", "127.0.0.1:1")
    assert done.returncode == 1
    assert "cannot join the Ray cluster at 127.0.0.1:1" in done.stderr
    assert "Traceback" not in done.stderr
