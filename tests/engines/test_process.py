"""The process pool: the conformance suite, and what only it promises."""

import asyncio
import dataclasses
import os
import signal
import subprocess
import sys

import psutil
import pytest

from shardmill_workers.engines.process import ProcessEngine
from tests.engines.conformance import *  # noqa: F403
from tests.engines.conformance import FILES, add, run_one
from tests.support.files import read_tree
from tests.support.jobs import has_ended, in_loop, start, until

PARENT = """
import asyncio, sys, threading
from shardmill_workers.engines.process import ProcessEngine
from tests.support.jobs import run
from tests.support.toy import Copy, Script
source, destination, script, how = sys.argv[1:]
if how == "spawned":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
run(Copy(source=source, destination=destination, script=Script(script)), engine=ProcessEngine(2))
"""


@pytest.fixture(scope="module")
def wait():
    with asyncio.Runner() as runner:
        yield lambda awaitable: runner.run(asyncio.wait_for(awaitable, 200))


@pytest.fixture(scope="module")
def engine(wait):
    started = wait(ProcessEngine(2).__aenter__())
    yield started
    wait(started.__aexit__())


async def own_pid(_shared, _payload, _advance):
    return os.getpid()


async def unpicklable(_shared, _payload, _advance):
    return lambda: None


def test_a_small_job_does_not_wait_behind_long_tasks(engine, wait, copying, tmp_path):
    small = dataclasses.replace(copying, destination=f"{tmp_path}/small", script=None)

    async def scenario():
        for name in FILES:
            copying.script.order("hold", name)
        huge = start(copying, engine)
        await until(lambda: len(copying.script.holding()) == engine.workers, huge)
        await start(small, engine)
        assert len(copying.script.started()) == engine.workers
        copying.script.release()
        await huge

    wait(scenario())
    assert read_tree(small.destination) == read_tree(copying.destination) == FILES


def test_a_worker_that_died_while_idle_costs_no_attempt(engine, wait):
    pid = wait(run_one(engine, own_pid)).result
    os.kill(pid, signal.SIGKILL)
    assert wait(run_one(engine, own_pid)).result != pid


@in_loop
async def test_workers_can_yield_the_cpu_to_their_parent():
    async with ProcessEngine(1, niceness=3) as nice:
        pid = (await run_one(nice, own_pid)).result
        assert psutil.Process(pid).nice() == min(psutil.Process().nice() + 3, 19)


def test_a_result_that_cannot_be_sent_is_an_error_and_no_hang(engine, wait):
    with pytest.raises(Exception, match="pickle"):
        wait(run_one(engine, unpicklable))
    assert wait(run_one(engine, add, 1, 2)).result == 3


@pytest.mark.parametrize("how", ["forked", "spawned"])
def test_workers_never_outlive_their_parent(wait, copying, how, pytestconfig):
    copying.script.order("spin", "f8")
    copying.script.order("hold", "f7")
    arguments = [copying.source, copying.destination, copying.script.folder, how]
    command = [sys.executable, "-c", PARENT, *arguments]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath) as parent:
        try:
            wait(until(lambda: len(copying.script.holding()) == 2))
            workers = psutil.Process(parent.pid).children()
            assert {worker.pid for worker in workers} == set(copying.script.holding().values())
            assert {"-c" in worker.cmdline() for worker in workers} == {how == "forked"}
        finally:
            parent.kill()
    wait(until(lambda: all(map(has_ended, workers))))
