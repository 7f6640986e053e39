"""Jobs on a store whose connections reset, stall, break off and answer 503."""

import json
import random

import pytest

from shardmill_workers.engines.process import ProcessEngine
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import MIB
from tests.crash.workloads import KILLS, KINDS, SEED
from tests.support import services
from tests.support.files import read_tree, upload, without_history, write_tree
from tests.support.jobs import in_loop, run, shardmill, start, stop, until
from tests.support.proxy import FAULTS, proxy
from tests.support.toy import Copy, Script

LARGE = {"large": random.Random(0).randbytes(17 * MIB), "a.index": b"marker"}


def reached_through(running, service, timeout):
    patience = {"SHARDMILL_STORAGE_TIMEOUT": str(timeout)}
    return services.environment(service.variables(running.port) | patience)


@pytest.mark.parametrize("kind", KINDS if KILLS >= 100 else KINDS[:3])
def test_a_job_ends_right_on_a_bad_network(s3_service, minio_url, workloads, kind):
    work = workloads(kind, None)
    remote = work.moved_to(upload(work.folder, f"{minio_url}/in"))
    chances = dict.fromkeys(FAULTS, 0.03) | {"stall": 0.005}
    faulty = proxy(s3_service.port, seed=f"{SEED} {kind}", **chances)
    with faulty as running, reached_through(running, s3_service, 2):
        done = shardmill(*remote.arguments(f"{minio_url}/place"))
    assert json.loads(done.stdout)["state"] == "succeeded", done.stdout + done.stderr
    assert running.faults.total() > 0
    assert without_history(read_tree(f"{minio_url}/place")) == without_history(remote.expected)
    assert s3_service.unfinished_uploads(minio_url) == []


@pytest.fixture
def copying(tmp_path, minio_url):
    write_tree(tmp_path / "source", LARGE)
    return Copy(source=f"{tmp_path}/source", destination=minio_url, script=Script(tmp_path / "s"))


@pytest.mark.parametrize("request_part", ["?uploads", "?uploadId"], ids=["begin", "complete"])
def test_a_lost_answer_leaves_no_upload_open(s3_service, copying, request_part):
    faults = ["lose_answer"]

    def script(line):
        return faults.pop() if faults and line.startswith("POST") and request_part in line else None

    with proxy(s3_service.port, script=script) as running, reached_through(running, s3_service, 30):
        run(copying)
    assert not faults
    assert read_tree(copying.destination) == LARGE
    assert s3_service.unfinished_uploads(copying.destination) == []


@pytest.mark.parametrize("ending", ["cancelled", "retried"])
@in_loop
async def test_a_killed_workers_upload_is_aborted(s3_service, copying, ending):
    copying.script.order("spin", "large")
    async with ProcessEngine(1) as engine:
        job = start(copying, engine)
        await until(copying.script.holding, job)
        await until(lambda: s3_service.unfinished_uploads(copying.destination), job)
        if ending == "cancelled":
            await stop(job)
        else:
            copying.script.order("die", "large")
            (copying.script.folder / "spin-large").unlink()
            await job
    assert read_tree(copying.destination) == (LARGE if ending == "retried" else {})
    assert s3_service.unfinished_uploads(copying.destination) == []


def test_a_store_that_goes_away_for_good_is_a_clear_error_and_the_job_can_run_again(
    s3_service, copying
):
    def script(_line):
        return "unavailable" if copying.script.started() else None

    with proxy(s3_service.port, script=script) as running:
        gone = reached_through(running, s3_service, 0.3)
        with gone, pytest.raises(StorageError, match=f"{copying.destination}.*the store"):
            run(copying)
    assert "a.index" not in read_tree(copying.destination)
    run(copying)
    assert read_tree(copying.destination) == LARGE
