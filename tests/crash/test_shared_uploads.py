"""One large object, whose parts several tasks upload."""

import asyncio
import io
import json
import random
import re
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import psutil
import pytest
import torch

from shardmill_workers import storage
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.corpus import joining
from shardmill_workers.corpus.request import MergeRequest
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.sizes import GIB, MIB
from shardmill_workers.storage.base import MOST_PARTS, UploadLostError
from shardmill_workers.transfer import phases, scheduling, uploads
from shardmill_workers.transfer.content import Zeros
from shardmill_workers.transfer.outputs import Output
from tests.support import checkpoints, gcs, services
from tests.support.daemon import PATIENCE_SECONDS, wait_until
from tests.support.datasets import write_flat
from tests.support.files import read_tree, write_tree
from tests.support.jobs import has_ended, in_loop, run, shardmill, start, stop, until
from tests.support.proxy import FAULTS, proxy
from tests.support.synthetic import random_state, write_zero

pytestmark = pytest.mark.slow

SHAPES = {"embedding": (9001, 1000), **{f"layer{n}": (1000, 2400 + n) for n in range(4)}}
"""75 MB of weights, in a file just large enough to be shared."""
PART = re.compile(r"PUT .*(partNumber=|comp=block&)")
COMPLETION = re.compile(r"POST .*uploadId=|PUT .*comp=blocklist")


@pytest.fixture(scope="module")
def state():
    return random_state(SHAPES)


@pytest.fixture(scope="module")
def tag(tmp_path_factory, state):
    return write_zero(tmp_path_factory.mktemp("large") / "tag", state, [list(SHAPES)], dp=2)


def request_for(tag, destination, form="torch", **options):
    return ConvertRequest(source=str(tag), destination=str(destination), format=form, **options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, tag, state):
    """A torch file, whose CRCs come late. zipfile and torch judge it."""
    run(request_for(tag, out := tmp_path_factory.mktemp("expected") / "out"))
    data = (tree := read_tree(out))["pytorch_model.bin"]
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    weights = torch.load(io.BytesIO(data), weights_only=True)
    assert all(torch.equal(weights[name], state[name, "fp32"]) for name in SHAPES)
    return tree


@dataclass
class Store:
    url: str
    service: object

    @property
    def out(self):
        return f"{self.url}/a b+ü"

    def open_uploads(self):
        """Azure's blocks are not among them: it drops those itself."""
        if self.url.startswith("s3"):
            return self.service.unfinished_uploads(self.url)
        return list(getattr(self.service, "uploads", ()))

    @contextmanager
    def through_proxy(self, timeout=30, **behaviour):
        with proxy(self.service.port, **behaviour) as running:
            patience = {"SHARDMILL_STORAGE_TIMEOUT": str(timeout)}
            with services.environment(self.service.variables(running.port) | patience):
                yield running

    def assert_holds(self, tree):
        found = read_tree(self.out)
        assert found.keys() == tree.keys()
        assert [name for name in tree if found[name] != tree[name]] == []
        assert self.open_uploads() == []


@pytest.fixture(params=["s3", "azure", "gcs"])
def store(request):
    url = request.getfixturevalue(f"{request.param.replace('s3', 'minio')}_url")
    yield Store(url, request.getfixturevalue(f"{request.param}_service"))
    asyncio.run(storage.delete([file.location for file in asyncio.run(storage.walk(url))]))


def only_on(*names):
    return pytest.mark.parametrize("store", names, indirect=True)


def count(pattern, running):
    return sum(bool(pattern.match(line)) for line in running.requests)


@contextmanager
def stalled(module, name, calls_before=0):
    """Have one call of an async function wait for ever. Yields whether it has come."""
    real, calls = getattr(module, name), []

    async def stalling(*arguments):
        calls.append(None)
        if len(calls) == calls_before + 1:
            await asyncio.Event().wait()
        return await real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, stalling)
        yield lambda: len(calls) > calls_before


async def suspend(request, *place):
    with stalled(*place) as has_come:
        job = start(request, InlineEngine(1), control := JobControl())
        await until(has_come, job)
        await stop(job, control)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "torch", "dtype": "bf16"},
        {"format": "safetensors"},
        {"format": "dcp"},
        {"format": "zero", "dp": 1, "stage": 2},
        {"format": "zero", "dp": 2, "stage": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_parts_may_end_at_any_byte(gcs_service, gcs_url, tmp_path, monkeypatch, options):
    """Also inside a number, a descriptor or the zip's directory."""
    source, chance = checkpoints.source("gpt2-z3-dp2"), random.Random(str(options))
    checkpoints.convert(source, tmp_path / "out", **options)
    right = read_tree(tmp_path / "out")
    monkeypatch.setattr(gcs, "_LEAST_PART_BYTES", 0)
    monkeypatch.setattr(scheduling, "_LEAST_TASK_BYTES", 1)
    monkeypatch.setattr(scheduling, "_MOST_TASKS_UNSHARED", 0)
    monkeypatch.setattr(uploads, "_MOST_UNSHARED_BYTES", 0)
    for number in range(2):
        size = max(map(len, right.values())) // chance.randrange(10, 60) | 1
        for module in (scheduling, uploads):
            monkeypatch.setattr(module, "part_bytes_for", lambda _, size=size: size)
        monkeypatch.setattr(scheduling, "_LEAST_PARTS_OF_ZIP", chance.randrange(1, 4))
        result = checkpoints.convert(source, out := f"{gcs_url}/{number}/out", **options)
        assert "finish uploads" in [phase["name"] for phase in result["stats"]["phases"]]
        assert read_tree(out) == right
    assert gcs_service.uploads == {}


@pytest.mark.parametrize("size", [65 * MIB, 80_000 * MIB + 1, 1000 * GIB + 7, 5 << 40])
def test_parts_are_within_the_limits_and_spread_over_tasks(size):
    traits = storage.traits("s3://bucket")
    groups = scheduling.schedule([Output("huge", [Zeros(size)])], traits, traits).groups
    lanes = sorted(lane for group in groups for lane in group.lanes)
    file = uploads.SharedFile("huge", size)
    parts = [index for _, start, stop in lanes for index in file.parts_of(start, stop - start)]
    assert parts == list(range(len(parts)))
    assert len(parts) <= MOST_PARTS
    assert (lanes[0].start, lanes[-1].stop) == (0, size)
    assert 5 * MIB <= size / (len(parts) - 1) <= 5 * GIB
    assert max(group.size for group in groups) <= min(size / 3, GIB + MIB)


def test_a_bad_network_changes_no_byte(store, tag, expected):
    chances = dict.fromkeys(FAULTS, 0.05) | {"stall": 0.01}
    with store.through_proxy(timeout=3, seed=store.url[:2], **chances) as running:
        done = shardmill("convert", tag, store.out, "--format=torch", "--workers=2")
    assert done.returncode == 0, done.stderr
    assert running.faults.total() > 0
    store.assert_holds(expected)


def test_lost_answers_leave_nothing_open_and_nothing_to_repeat(store, tag, expected):
    unharmed = [re.compile(r"POST .*\?uploads"), PART, COMPLETION]

    def script(line):
        for pattern in filter(lambda pattern: pattern.match(line), unharmed):
            unharmed.remove(pattern)
            return "lose_answer"
        return None

    with store.through_proxy(script=script) as running:
        run(request_for(tag, store.out))
    assert (count(PART, running), count(COMPLETION, running)) == (9 + 1, 1 + 1)
    store.assert_holds(expected)


@in_loop
async def test_a_resumed_job_sends_only_the_missing_parts(store, tag, expected):
    await suspend(request := request_for(tag, store.out), phases, "run_lanes", 1)
    assert "pytorch_model.bin" not in read_tree(store.out)
    with store.through_proxy() as running:
        await start(request, InlineEngine(1))
    assert count(PART, running) == 1
    store.assert_holds(expected)


@only_on("s3", "gcs")
@in_loop
async def test_a_job_whose_upload_was_aborted_meanwhile_begins_another(store, tag, expected):
    await suspend(request := request_for(tag, store.out), phases, "run_lanes", 1)
    await storage.blob_store(store.url).abort_uploads(store.url, lambda _: True)
    assert store.open_uploads() == []
    await start(request, InlineEngine(1))
    store.assert_holds(expected)


@only_on("s3", "gcs")
@pytest.mark.parametrize("ending", ["cancelled", "damaged", "replaced"])
@in_loop
async def test_a_job_that_comes_to_nothing_leaves_no_upload(store, tag, tmp_path, ending):
    request = request_for(tag, store.out, "safetensors")
    if ending == "cancelled":
        with stalled(phases, "run_lanes", 2) as has_come:
            job = start(request, InlineEngine(1))
            await until(has_come, job)
            assert store.open_uploads()
            await stop(job)
    elif ending == "damaged":
        files = {name: bytearray(data) for name, data in read_tree(tag).items()}
        shard = files["zero_pp_rank_1_mp_rank_00_optim_states.pt"]
        shard[-MIB] ^= 1  # the weights come last
        write_tree(tmp_path, files)
        with pytest.raises(DamagedFileError, match="fails its CRC"):
            await start(request_for(tmp_path, store.out, "safetensors"), InlineEngine())
    else:
        await suspend(request, phases, "run_lanes", 2)
        other = request_for(checkpoints.source("z2-plain-dp3"), store.out, "safetensors")
        await start(other, InlineEngine())
    assert bool(read_tree(store.out)) == (ending == "replaced")
    assert store.open_uploads() == []


@pytest.mark.parametrize(
    ("store", "victim", "moment"),
    [
        ("s3", "workers", PART),
        ("s3", "all", COMPLETION),
        ("azure", "all", COMPLETION),
        ("gcs", "all", PART),
    ],
    indirect=["store"],
    ids=lambda value: {PART: "part", COMPLETION: "completion"}.get(value),
)
def test_a_kill_changes_no_byte(store, tag, expected, victim, moment):
    """The request at which it strikes still reaches the store, if it has been sent whole."""
    arguments = ["convert", str(tag), store.out, "--format=torch", "--workers=2", "--json"]
    killed = []

    def script(line):
        if moment.match(line) and not killed and count(PART, running) > 4:
            killed.extend(psutil.Process(process.pid).children())
            for one in [process] * (victim == "all") + killed:
                one.kill()

    with store.through_proxy(script=script) as running:
        process = subprocess.Popen([sys.executable, "-m", "shardmill", *arguments])
        try:
            assert process.wait(PATIENCE_SECONDS) == (-9 if victim == "all" else 0)
        finally:
            process.kill()
        wait_until(lambda: killed and all(map(has_ended, killed)), "the workers to end")
        if victim == "all":
            assert json.loads(shardmill(*arguments).stdout)["state"] == "succeeded"
    if moment is COMPLETION:
        assert count(PART, running) == 9
    store.assert_holds(expected)


@in_loop
async def test_a_stale_worker_cannot_change_a_finished_object(store):
    multipart, location = storage.blob_store(store.url).multipart, f"{store.out}/file"
    stale = await multipart.begin(location)
    stale_tags = [await multipart.put_part(stale, 1, [b"stale"])]
    await storage.blob_store(store.url).abort_uploads(store.out, lambda _: True)
    own = await multipart.begin(location)
    await multipart.complete(own, tags := [await multipart.put_part(own, 1, [b"right"])])
    with pytest.raises(UploadLostError):
        await multipart.complete(stale, stale_tags)
    await asyncio.gather(multipart.put_part(own, 2, [b"late"]), return_exceptions=True)
    await multipart.complete(own, tags)
    store.assert_holds({"file": b"right"})


@only_on("s3")
def test_an_old_output_stays_until_the_new_one_is_whole(store, tag, expected):
    run(request_for(checkpoints.source("z2-plain-dp3"), store.out))
    old, request = read_tree(store.out), request_for(tag, store.out, overwrite=True)
    refusing = store.through_proxy(
        0.3, script=lambda line: COMPLETION.match(line) and "unavailable"
    )
    with refusing, pytest.raises(StorageError, match="503"):
        run(request)
    store.assert_holds(old)
    run(request)
    store.assert_holds(expected)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Three pairs whose ends fall inside parts, and the 70 MB of their merge."""
    folder, chance = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    tokens = [chance.integers(0, 1 << 16, size, "<u2") for size in (33_000_001, 3, 2_000_003)]
    prefixes = [write_flat(folder / str(n), ids, [1, len(ids) - 1]) for n, ids in enumerate(tokens)]
    run(request := MergeRequest(source=tuple(prefixes), destination=str(folder / "out/all")))
    tree = read_tree(folder / "out")
    assert tree["all.bin"] == np.concatenate(tokens).tobytes()
    return request, tree


def merge_into(store, merged):
    return replace(merged[0], destination=f"{store.out}/all")


@in_loop
async def test_a_resumed_merge_sends_only_the_missing_parts(store, merged):
    await suspend(request := merge_into(store, merged), joining._Copy, "write", 1)
    assert "all.bin" not in read_tree(store.out)
    with store.through_proxy() as running:
        await start(request, InlineEngine(1))
    assert count(PART, running) == 1
    store.assert_holds(merged[1])


@only_on("s3")
@pytest.mark.parametrize("ending", ["cancelled", "aborted"])
@in_loop
async def test_a_merge_leaves_no_upload(store, merged, ending):
    with stalled(joining._Copy, "write", 1) as has_come:
        job = start(request := merge_into(store, merged), InlineEngine(1), control := JobControl())
        await until(has_come, job)
        assert store.open_uploads()
        await stop(job, control if ending == "aborted" else None)
    if ending == "aborted":
        await storage.blob_store(store.url).abort_uploads(store.url, lambda _: True)
        await start(request, InlineEngine(1))
    store.assert_holds(merged[1] if ending == "aborted" else {})


def test_a_merge_on_a_bad_network_changes_no_byte(store, merged):
    chances = dict.fromkeys(FAULTS, 0.05) | {"stall": 0.01}
    with store.through_proxy(timeout=3, seed=store.url[:2], **chances) as running:
        done = shardmill("merge", *merged[0].sources, f"{store.out}/all", "--workers=2")
    assert done.returncode == 0, done.stderr
    assert running.faults.total() > 0
    store.assert_holds(merged[1])
