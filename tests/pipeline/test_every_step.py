"""A job is stopped at each step that changes its destination, in turn, in three ways."""

import asyncio
import errno
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline import renames
from shardmill_workers.pipeline.runner import JobControl, discard_job
from shardmill_workers.storage.blob import BlobStore
from tests.pipeline.trees import MINE, NEIGHBOURS, NEW, OLD, OWNS, assert_holds, below
from tests.support.files import read_tree, write_tree
from tests.support.jobs import run
from tests.support.toy import Copy, Unplannable

ENGINE = InlineEngine(1)
LOCAL = ["new", "exchange", "two renames", "owns", "shared"]
BLOB = ["blob new", "blob overwrite", "blob owns"]


@dataclass
class Case:
    top: str
    request: Copy
    old: dict
    kept: dict
    stored: list

    def control(self, attempt=1, is_dead=lambda: False, **options):
        async def store(result):
            if is_dead():
                raise ShardmillError("a process that has crashed stores nothing")
            self.stored.append(result)

        return JobControl("job", attempt=attempt, on_committed=store, **options)

    def visible(self):
        tree = read_tree(self.request.destination).items()
        return {n: data for n, data in tree if ".shardmill" not in n and n not in self.kept}

    def assert_whole_or_unmarked(self):
        visible = self.visible()
        assert not visible.get("a.index") or visible in (self.old, NEW)  # an empty one is none
        assert "latest" not in read_tree(self.top) or visible == NEW

    def assert_done(self):
        assert_holds(self.top, below("out", NEW | self.kept) | {"latest": b"out"})

    def take_up(self, attempt):
        """As a daemon does."""
        if self.stored:
            asyncio.run(discard_job(self.request, ENGINE, self.control(attempt)))
        else:
            run(self.request, self.control(attempt), ENGINE)


@pytest.fixture
def cases(request, source, tmp_path, monkeypatch):
    """Yields a step's number and a fresh destination, until a job ends before that step."""
    mode = request.param
    place = request.getfixturevalue("s3_url") if "blob" in mode else tmp_path / "place"
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if mode == "two renames":  # as on NFS and Lustre
        monkeypatch.setattr(renames, "exchange", lambda *_: False)

    def each():
        for step in itertools.count():
            top, old = f"{place}/{step}", {} if "new" in mode else OLD
            owns, kept = (OWNS, NEIGHBOURS) if "owns" in mode else (None, {})
            kept = MINE if mode in ("shared", "blob overwrite") else kept
            write_tree(f"{top}/out", old | kept)
            options = {
                "overwrite": bool(old),
                "owns": owns,
                "replaces": tuple(old),
                "pointers": ((f"{top}/latest", "out"),),
            }
            yield (
                step,
                Case(top, Copy(source=source, destination=f"{top}/out", **options), old, kept, []),
            )

    return each()


@contextmanager
def at_step(number, act, *, and_after=False):
    """Call `act` before that change. Yields an event that says whether it was reached."""
    steps, reached = itertools.count(), threading.Event()

    def intercept():
        if next(steps) == number or (and_after and reached.is_set()):
            reached.set()
            act()

    def watched(call):
        def wrapper(*arguments, **options):
            intercept()
            return call(*arguments, **options)

        return wrapper

    async def ask(store, action, *arguments, _ask=BlobStore._ask, **options):
        if action in ("write", "remove"):
            try:
                intercept()
            except OSError as error:
                raise StorageError(str(error)) from None
        return await _ask(store, action, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "mkdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(BlobStore, "_ask", ask)
        yield reached


def fail():
    raise OSError(errno.EIO, "injected")


def break_off(case, step, *, for_good):
    """With `for_good` no later change happens either, which is all that a crash amounts to."""
    with at_step(step, fail, and_after=for_good) as reached, suppress(ShardmillError):
        run(case.request, case.control(is_dead=lambda: for_good and reached.is_set()), ENGINE)
    return reached.is_set()


@pytest.mark.parametrize("cases", LOCAL + BLOB, indirect=True)
def test_a_crash_shows_no_mixture_and_the_next_attempt_finishes(cases):
    for step, case in cases:
        if not break_off(case, step, for_good=True):
            break
        case.assert_whole_or_unmarked()
        case.take_up(2)
        case.assert_done()
        assert len(case.stored) == 1
    assert step > 10


@pytest.mark.slow
@pytest.mark.parametrize("cases", LOCAL + BLOB, indirect=True)
def test_a_crashed_job_that_is_cancelled_leaves_the_old_output_or_the_new(cases):
    for step, case in cases:
        if not break_off(case, step, for_good=True):
            break
        asyncio.run(discard_job(case.request, ENGINE, case.control(2)))
        left = {name: data for name, data in read_tree(case.top).items() if name != "latest"}
        assert left in (below("out", case.old | case.kept), below("out", NEW | case.kept))
    assert step > 10


@pytest.mark.parametrize("cases", LOCAL, indirect=True)
def test_a_job_that_fails_leaves_the_old_local_output_whole(cases):
    for step, case in cases:
        if not break_off(case, step, for_good=False):
            break
        assert case.visible() == (NEW if case.stored else case.old), step
    assert step > 10


@pytest.mark.parametrize("cases", BLOB[1:], indirect=True)
def test_a_blob_overwrite_that_fails_leaves_the_old_output_or_completes(cases):
    for step, case in cases:
        if not break_off(case, step, for_good=False):
            break
        assert case.visible() in (case.old, NEW), step
    assert step > 10


@pytest.mark.parametrize("cases", ["two renames", "shared", "blob overwrite"], indirect=True)
def test_another_job_completes_a_crashed_commit_before_it_fails(cases):
    for step, case in cases:
        if not break_off(case, step, for_good=True):
            break
        with pytest.raises(ShardmillError, match="cannot be planned"):
            run(Unplannable(**vars(case.request)), engine=ENGINE)
        assert case.visible() in (case.old, NEW), step
    assert step > 10


@pytest.mark.slow
@pytest.mark.parametrize("cases", LOCAL + BLOB, indirect=True)
def test_an_attempt_that_wakes_after_its_successor_changes_nothing(cases):
    for step, case in cases:
        taken_over = threading.Event()

        def pause(case=case, taken_over=taken_over):
            taken_over.set()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(case.take_up, 2).result()

        async def is_owner(taken_over=taken_over):
            return not taken_over.is_set()

        with at_step(step, pause) as reached, suppress(ShardmillError):
            run(case.request, case.control(is_owner=is_owner), ENGINE)
        if not reached.is_set():
            break
        case.assert_done()
        assert len(case.stored) == 1
    assert step > 10
