"""What a watch does when its jobs, its host or its rights fall short."""

import asyncio
import json

import pytest

from shardmill_workers.watch.host import Outcome, TryLaterError
from tests.storage.test_s3 import team  # noqa: F401
from tests.support.files import read_tree, upload
from tests.watch.runs import TAG, Watch, names, save


@pytest.fixture
def watch(tmp_path):
    save(TAG, tmp_path / "run/global_step1")
    return Watch(tmp_path / "run", tmp_path / "eval/{step}")


def test_a_job_that_fails_on_storage_gets_three_tries_and_can_then_be_retried(watch, tmp_path):
    async def fail(request, key):
        watch.outcomes[key] = Outcome("failed", "the disk is full", is_storage_error=True)
        asked.append((request, key))
        return key

    asked, submit, watch.submit = [], watch.submit, fail
    watch.until({1: "failed"}).look(4)
    assert len(asked) == 3 and watch.ledger.warnings() == ["step 1: the disk is full"]
    asyncio.run(submit(*asked[-1]))
    assert watch.until({1: "converted"}).ledger.with_output()


def test_a_job_keeps_its_key_over_a_full_queue_and_a_restart(watch, tmp_path):
    async def refuse(request, key):
        keys.append(key)
        raise TryLaterError("the queue is full")

    async def store(ledger):
        stored.append(json.dumps(ledger.stored()))

    keys, stored, watch.submit, watch.store = [], [], refuse, store
    watch.until(lambda: len(keys) == 2)
    assert watch.ledger.warnings() == ["the queue is full"]
    first = next(state for state in stored if keys[0] in state)
    again = Watch(tmp_path / "run", tmp_path / "eval/{step}", stored=json.loads(first))
    again.until({1: "converted"})
    assert {*keys} == again.outcomes.keys() and names(tmp_path / "eval") == ["1"]


def test_the_record_stands_in_for_a_job_that_was_deleted(watch):
    watch.until(lambda: watch.jobs).outcomes.clear()
    assert len(watch.until({1: "converted"}).look(3).jobs) == 1


def test_a_watch_needs_no_right_above_its_run(team):  # noqa: F811
    folder, as_member = team
    for step in (1, 2):
        upload(TAG, f"{folder}/global_step{step}")
    with as_member:
        watch = Watch(folder, folder + "/eval-{step}", keep=1)
        asyncio.run(watch.follower.conversions.adopt_outputs())
        watch.until({1: "removed", 2: "converted"}).look(3)
        assert not watch.ledger.warnings()
        assert {name[:6] for name in read_tree(folder)} == {"global", "eval-2"}
