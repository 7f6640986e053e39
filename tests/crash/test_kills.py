"""Real commands and daemons are killed at seeded random moments, and their jobs end right.

SHARDMILL_KILLS sets the number of kills, and SHARDMILL_KILL_SEED chooses other moments.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline import areas
from shardmill_workers.storage import locations
from tests.crash.workloads import KILLS, KINDS, SEED, Workload
from tests.pipeline.trees import assert_holds
from tests.support.daemon import PATIENCE_SECONDS, Daemon, wait_until
from tests.support.files import read_tree, write_tree
from tests.support.jobs import has_ended, shardmill

VICTIMS = ("everyone", "the parent", "everyone", "a worker", "everyone", "SIGTERM")


def _trials():
    """Any few in a row differ in kind, runner and store; 4 * len(KINDS) hold every pairing."""
    settings = list(itertools.product(["embedded", "daemon"], ["local", "s3"]))
    for number in range(KILLS):
        lap, kind = divmod(number, len(KINDS))
        runner, store = settings[(lap + kind) % len(settings)]
        name = f"{number}-{KINDS[kind]}-{runner}-{store}"
        yield pytest.param(number, KINDS[kind], runner, store, id=name)


@dataclass
class Trial:
    work: Workload
    place: str
    old: dict
    victim: str
    delay: float

    def has_work_area(self):
        if not locations.is_url(self.place):
            return any(map(areas.is_area_name, areas.names(self.place)))
        return any(areas.NAME in file.location for file in asyncio.run(storage.walk(self.place)))

    def strike(self, process, is_over):
        """Return whether the job was still under way."""
        while not (self.has_work_area() or is_over()):
            time.sleep(0.002)
        time.sleep(self.delay)
        was_under_way = self.has_work_area()
        workers = []
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            workers = psutil.Process(process.pid).children()
            if self.victim == "a worker":
                for worker in workers[:1]:
                    worker.kill()
                return was_under_way
            kill = os.killpg if self.victim == "everyone" else os.kill
            kill(process.pid, signal.SIGTERM if self.victim == "SIGTERM" else signal.SIGKILL)
        process.wait(PATIENCE_SECONDS)
        wait_until(lambda: all(map(has_ended, workers)), "the workers to end with their parent")
        self.assert_no_mixture()
        return was_under_way

    def visible(self):
        """A store may still be serving the dead process's last requests, so look until it rests."""
        while True:
            before = asyncio.run(storage.walk(self.place))
            with suppress(StorageError):
                tree = read_tree(self.place)
                if asyncio.run(storage.walk(self.place)) == before:
                    return {name: data for name, data in tree.items() if areas.NAME not in name}

    def assert_no_mixture(self):
        """Where a marker shows, all other files are there, and of the same output."""
        visible = {name: data for name, data in self.visible().items() if name.startswith("out")}
        visible = {n: d for n, d in visible.items() if d or not areas.matches(n, self.work.markers)}
        if any(areas.matches(name, self.work.markers) for name in visible):
            whole = self.old if b"old" in visible.values() else self.work.expected
            assert visible.items() <= whole.items()
            missing = [name for name in whole if name.startswith("out") and name not in visible]
            assert all(areas.matches(name, self.work.markers) for name in missing)


def embedded(trial, _folder):
    arguments = trial.work.arguments(trial.place, overwrite=bool(trial.old))
    command = [sys.executable, "-m", "shardmill", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            was_under_way = trial.strike(process, lambda: process.poll() is not None)
            printed = process.communicate(timeout=PATIENCE_SECONDS)[0]
        finally:
            process.kill()
    if process.returncode == 0:
        return was_under_way, json.loads(printed)["result"]
    assert trial.victim != "a worker", printed
    was_whole = trial.visible() == trial.work.expected
    job = json.loads(shardmill(*arguments).stdout)
    assert job["state"] == "succeeded" or (was_whole and "--overwrite" in job["error"]["detail"])
    return was_under_way, job["result"]


def through_a_daemon(trial, folder):
    roots = [trial.place, trial.work.folder]
    with Daemon(folder, *(f"--root={root}" for root in roots)) as daemon:
        fields = trial.work.fields(trial.place, overwrite=bool(trial.old))
        job = daemon.client.submit(trial.work.kind, **fields)
        was_under_way = trial.strike(daemon.process, lambda: daemon.client.get(job.id).finished_at)
        if trial.victim != "a worker":
            daemon.start()
        job = daemon.client.wait(job, PATIENCE_SECONDS)
        assert job.state == "succeeded", daemon.log
        assert "Traceback" not in daemon.log
    return was_under_way, job.result


@pytest.mark.parametrize(("number", "kind", "runner", "store"), list(_trials()))
def test_a_killed_job_ends_right(request, workloads, tmp_path, number, kind, runner, store):
    service = request.getfixturevalue("s3_service") if store == "s3" else None
    top = request.getfixturevalue("s3_url") if service else str(tmp_path)
    chance, work = random.Random(f"{SEED} {number}"), workloads(kind, service)
    old = {n: b"old" for n in work.expected if n.startswith("out")} if chance.random() < 0.3 else {}
    victim, delay = chance.choice(VICTIMS), chance.uniform(0, work.seconds)
    run = embedded if runner == "embedded" else through_a_daemon
    for tries in range(8):  # a kill counts only if the job was under way
        trial = Trial(work, f"{top}/{tries}", old, victim, delay / 2**tries)
        if not service:
            os.mkdir(trial.place)
        write_tree(trial.place, old)
        was_under_way, result = run(trial, tmp_path / f"daemon{tries}")
        assert_holds(trial.place, work.expected)
        if was_under_way:
            break
    else:
        pytest.fail("every kill came too late")
    if service:
        assert service.unfinished_uploads(top) == []
    asyncio.run(storage.delete([file.location for file in asyncio.run(storage.walk(top))]))
    print(
        f"killed {victim}; tasks skipped: {result['stats']['skipped_tasks'] if result else 'all'}"
    )
