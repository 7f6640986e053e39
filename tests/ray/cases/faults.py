"""What only a cluster can get wrong: placement, and nodes that differ, freeze or disappear."""

import asyncio
import time

import psutil
import pytest

from shardmill_workers import __version__
from shardmill_workers.engines.base import WorkerLostError
from shardmill_workers.engines.ray_engine import RayEngine
from shardmill_workers.engines.ray_lease import SHORTEST_LEASE_SECONDS
from shardmill_workers.errors import ShardmillError
from tests.ray import tasks
from tests.ray.cluster import ray_cluster
from tests.ray.tasks import call, ignore_progress
from tests.support.jobs import until


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as running:
        running.add_node(cpus=2, TEST_NODE="a")
        yield running


@pytest.fixture(scope="module")
def engine(cluster, wait):
    started = wait(RayEngine(None, cluster.address).__aenter__())
    yield started
    wait(started.__aexit__())


async def start_ticking(engine, file):
    """Return the running attempt and its process."""
    running = asyncio.ensure_future(engine.run(call(tasks.tick, file), ignore_progress))
    await until(lambda: file.exists() and file.read_text().count("\n"))
    return running, psutil.Process(int(file.read_text().split()[0]))


async def grows(file, seconds):
    before = file.stat().st_size
    await asyncio.sleep(seconds)
    return file.stat().st_size > before


def process_named(part):
    # The namespace holds this test's processes alone.
    (found,) = [
        p for p in psutil.process_iter(["cmdline"]) if part in " ".join(p.info["cmdline"] or ())
    ]
    return found


def test_tasks_spread_over_a_node_that_joins_later(cluster, engine, wait, tmp_path):
    assert engine.workers == 2
    node = cluster.add_node(cpus=2, TEST_NODE="b")
    wait(until(lambda: engine.workers == 4))

    async def meet(count):
        (folder := tmp_path / str(count)).mkdir()
        meeting = call(tasks.meet, (folder, count))
        reports = await asyncio.gather(
            *(engine.run(meeting, ignore_progress) for _ in range(count))
        )
        return sorted(report.result for report in reports)

    assert wait(meet(2)) == ["a", "b"], "although either node has room for both"
    assert wait(meet(4)) == ["a", "a", "b", "b"]
    cluster.kill(node)
    wait(until(lambda: engine.workers == 2))


def test_an_attempt_that_is_cut_off_stops_writing_until_it_is_heard_again(engine, wait, tmp_path):
    async def scenario():
        running, _ = await start_ticking(engine, file := tmp_path / "ticks")
        grantor = process_named("ray::Grantor")
        grantor.suspend()
        try:
            while await grows(file, SHORTEST_LEASE_SECONDS):
                assert not running.done()
            assert not running.done(), "held still, not ended"
        finally:
            grantor.resume()
        size = file.stat().st_size
        await until(lambda: file.stat().st_size > size)
        running.cancel()
        await asyncio.wait([running])

    wait(scenario())


def test_a_frozen_node_is_given_up_and_its_attempt_does_not_go_on(cluster, engine, wait, tmp_path):
    async def scenario():
        blockers = [(await start_ticking(engine, tmp_path / name))[0] for name in "12"]
        node = await asyncio.to_thread(cluster.add_node)
        running, worker = await start_ticking(engine, file := tmp_path / "ticks")
        # Its raylet stays frozen, so nothing but the lease can stop the worker when it wakes.
        cluster.raylet(node).suspend()
        worker.suspend()
        with pytest.raises(WorkerLostError):
            await running
        ticks = file.read_text().count("\n")
        worker.resume()
        await asyncio.sleep(2)
        assert file.read_text().count("\n") <= ticks + 1, "one write may have been under way"
        cluster.kill(node)
        for blocker in blockers:
            blocker.cancel()
        await asyncio.wait(blockers)

    wait(scenario())


def test_another_version_on_a_node_is_refused(cluster, engine, wait, tmp_path):
    (tmp_path / "shardmill_workers.py").write_text('__version__ = "0.0.1"')
    node = cluster.add_node(PYTHONPATH=str(tmp_path))
    message = rf"Ray node \S+ has shardmill 0\.0\.1, but this is shardmill {__version__}; install"
    with pytest.raises(ShardmillError, match=message):
        wait(RayEngine(None, cluster.address).__aenter__())
    with pytest.raises(ShardmillError, match=message):  # by an engine that was there before it
        for _ in range(20):
            wait(engine.run(call(tasks.read_variable, "HOME"), ignore_progress))
    cluster.kill(node)
    wait(until(lambda: engine.workers == 2))


def test_a_dead_driver_is_replaced_and_its_tasks_end(engine, wait, tmp_path):
    async def scenario():
        running, _ = await start_ticking(engine, file := tmp_path / "ticks")
        process_named("engines.ray_driver").kill()
        with pytest.raises(WorkerLostError):
            await running
        assert not await grows(file, 0.5)
        return await engine.run(call(tasks.read_variable, "TEST_NODE"), ignore_progress)

    assert wait(scenario()).result == "a"


def test_a_cluster_that_goes_away_is_an_error_not_a_hang(cluster, engine, wait, tmp_path):
    async def scenario():
        running, _ = await start_ticking(engine, tmp_path / "ticks")
        cluster.shut_down()
        with pytest.raises(WorkerLostError):
            await running
        started = time.monotonic()
        with pytest.raises(
            ShardmillError, match=f"cannot join the Ray cluster at {cluster.address}"
        ):
            await engine.run(call(tasks.read_variable, "HOME"), ignore_progress)
        assert time.monotonic() - started < 60

    wait(scenario())
