"""What every engine must do.

Import all of it into a test module that has two fixtures: `engine`, started, with two workers or
more that see this machine's files; and `wait`, which runs an awaitable on the engine's loop.
"""

import asyncio
import os
import pickle
import uuid

import pytest

from shardmill_workers import storage
from shardmill_workers.engines.base import Call, SharedData, TaskCrashedError
from shardmill_workers.errors import ShardmillError, StorageError, UsageError
from shardmill_workers.pipeline.runner import JobControl
from tests.support.files import read_tree, write_tree
from tests.support.jobs import start, stop, until
from tests.support.toy import Copy, Script

FILES = {f"f{number}": bytes([number]) * 100 * (number + 1) for number in range(9)}


@pytest.fixture
def copying(tmp_path):
    write_tree(tmp_path / "source", FILES)
    script = Script(tmp_path / "script")
    yield Copy(source=f"{tmp_path}/source", destination=f"{tmp_path}/out/copy", script=script)
    script.release()


def run_one(engine, work, shared=None, payload=None, roots=None, on_progress=lambda *_: None):
    data = SharedData(uuid.uuid4().hex, pickle.dumps((work, shared)))
    return engine.run(Call("job", 0, roots, data, pickle.dumps(payload)), on_progress)


async def add(shared, payload, advance):
    for _ in range(1000):
        advance(2, documents=1)
    return shared + payload


async def throw(error, _payload, _advance):
    raise error


async def look(_shared, location, _advance):
    return await storage.stat(location)


def test_a_task_returns_its_result_and_all_of_its_progress(engine, wait):
    reports = []
    large = bytes(3 << 20)
    running = run_one(engine, add, large, b"end", on_progress=lambda *done: reports.append(done))
    assert wait(running).result == large + b"end"
    assert sum(units for units, _ in reports) == 2000
    assert sum(counters.get("documents", 0) for _, counters in reports) == 1000


def test_an_expected_error_keeps_its_type_and_any_other_its_traceback(engine, wait):
    with pytest.raises(UsageError, match="no such flag") as raised:
        wait(run_one(engine, throw, UsageError("no such flag", "flag")))
    assert raised.value.field == "flag"
    for error in (KeyError("k"), SystemExit(3)):
        with pytest.raises(TaskCrashedError, match=f"(?s)in throw.*{type(error).__name__}"):
            wait(run_one(engine, throw, error))
    assert wait(run_one(engine, add, 1, 2)).result == 3


def test_a_task_is_confined_to_its_roots(engine, wait, tmp_path):
    with pytest.raises(StorageError, match="outside the daemon's roots"):
        wait(run_one(engine, look, payload=f"{tmp_path}/file", roots=(f"{tmp_path}/root",)))


def test_a_job_gives_its_output_and_stats(engine, wait, copying, tmp_path):
    async def scenario():
        return await start(copying, engine)

    result = wait(scenario())
    assert read_tree(tmp_path / "out") == {f"copy/{name}": data for name, data in FILES.items()}
    assert result["copied"] == sorted(FILES)
    stats, size = result["stats"], sum(map(len, FILES.values()))
    assert (stats["bytes_read"], stats["bytes_written"]) == (size, size + len("scratch"))
    assert stats["requests"] > len(FILES)
    assert [phase["name"] for phase in stats["phases"]] == ["plan", "copy", "commit"]


def test_the_largest_tasks_start_first_and_none_waits_for_a_batch(engine, wait, copying):
    script, control = copying.script, JobControl()
    largest = sorted(FILES, reverse=True)[: engine.workers]

    async def scenario():
        for name in largest:
            script.order("hold", name)
        job = start(copying, engine, control)
        await until(lambda: len(script.holding()) == len(largest), job)
        assert set(script.started()) == set(largest)
        await until(lambda: control.progress.done > 0, job)  # before any task has ended
        (script.folder / f"hold-{largest[-1]}").unlink()
        await until(lambda: len(script.started()) == len(FILES), job)
        script.release()
        await job

    wait(scenario())
    assert script.started()[len(largest) :] == sorted(set(FILES) - set(largest), reverse=True)


@pytest.mark.parametrize("action", ["hold", "spin"])
def test_a_cancelled_job_stops_and_leaves_nothing(engine, wait, copying, tmp_path, action):
    async def scenario():
        copying.script.order(action, "f8")
        job = start(copying, engine)
        await until(copying.script.holding, job)
        await stop(job)
        copying.script.release()
        assert (await run_one(engine, add, 1, 2)).result == 3
        await asyncio.sleep(0.1)  # a task that lived on would now finish its file

    wait(scenario())
    assert sorted(os.listdir(tmp_path)) == ["script", "source"]


def test_a_suspended_job_resumes_where_it_was(engine, wait, copying):
    script, control = copying.script, JobControl()

    async def scenario():
        script.order("hold", "f8")
        job = start(copying, engine, control)
        await until(lambda: control.progress.counters["files"] == len(FILES) - 1, job)
        await asyncio.sleep(0.2)  # the last task's result follows its progress
        await stop(job, control)
        script.release()
        return await start(copying, engine, JobControl(control.id, attempt=2))

    skipped = wait(scenario())["stats"]["skipped_tasks"]
    assert len(FILES) - 2 <= skipped < len(FILES)
    assert len(script.started()) == 2 * len(FILES) - skipped
    assert read_tree(copying.destination) == FILES


def test_a_dead_worker_costs_only_its_own_task(engine, wait, copying):
    script = copying.script

    async def scenario():
        script.order("hold", "f8")
        script.order("die", "f7", times=2)
        job = start(copying, engine)
        await until(lambda: "f0" in script.started(), job)
        script.release()
        await job

    wait(scenario())
    assert sorted(script.started()) == sorted([*FILES, "f7", "f7"])
    assert read_tree(copying.destination) == FILES


def test_a_task_that_keeps_killing_its_worker_fails_its_job(engine, wait, copying, tmp_path):
    async def scenario():
        copying.script.order("die", "f8", times=99)
        await start(copying, engine)

    with pytest.raises(ShardmillError, match="task f8 lost its worker 3 times"):
        wait(scenario())
    assert copying.script.started().count("f8") == 3
    assert not (tmp_path / "out").exists()
