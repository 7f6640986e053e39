"""What only a blob store can get wrong: uploads in parts, and a network that fails."""

import asyncio
import random
import re
from contextlib import contextmanager

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.sizes import GIB, MIB
from shardmill_workers.storage import blob
from shardmill_workers.storage.base import MOST_PARTS, part_bytes_for
from shardmill_workers.storage.request_slots import LEAST_REQUESTS, MOST_REQUESTS, requests_for
from tests.support import gcs, services
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, run, until
from tests.support.proxy import FAULTS, proxy
from tests.support.toy import Copy

LARGE = random.Random(0).randbytes(17 * MIB)


@pytest.fixture(params=["s3", "azure", "gcs"])
def store(request):
    """A bucket, and a context in which it is reached through a proxy with a given behaviour."""
    service = request.getfixturevalue(f"{request.param}_service")

    @contextmanager
    def through_proxy(timeout=30, **behaviour):
        with proxy(service.port, **behaviour) as running:
            patience = {"SHARDMILL_STORAGE_TIMEOUT": str(timeout)}
            with services.environment(service.variables(running.port) | patience):
                yield running

    return request.getfixturevalue(f"{request.param}_url"), through_proxy


def at_first_try(fault, pattern):
    seen = set()

    def script(line):
        is_new = line not in seen
        seen.add(line)
        return fault if is_new and re.search(pattern, line) else None

    return script


@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_request_outlasts_a_passing_fault(store, fault):
    url, through_proxy = store
    timeout, methods = (1, "^GET") if fault == "stall" else (30, "")
    with through_proxy(timeout, script=at_first_try(fault, methods)) as running:
        write_tree(url, {"kept": LARGE[:100_000], "gone": b"."})
        assert asyncio.run(storage.stat(f"{url}/gone")).size == 1
        asyncio.run(storage.delete([f"{url}/gone"]))
        assert read_tree(url) == {"kept": LARGE[:100_000]}
    assert running.faults[fault] >= 2


@pytest.mark.parametrize("fault", ["reset", "unavailable", "lose_answer"])
def test_each_part_of_an_upload_is_retried(store, fault):
    url, through_proxy = store
    with through_proxy(script=at_first_try(fault, "partNumber=|blockid=")) as running:
        write_tree(url, {"large": LARGE})
    assert running.faults[fault] >= 2
    assert read_tree(url) == {"large": LARGE}


def test_a_store_that_stays_down_is_named(store):
    url, through_proxy = store
    down = through_proxy(0.2, unavailable=1)
    with down, pytest.raises(StorageError, match=f"cannot list {url}/x: the store"):
        asyncio.run(storage.walk(f"{url}/x"))


def test_what_obstore_has_retried_is_not_retried_again(s3_service, s3_url, monkeypatch):
    calls, head = [], blob.obstore.head_async
    monkeypatch.setattr(blob.obstore, "head_async", lambda *a: calls.append(a) or head(*a))
    with proxy(s3_service.port) as running:
        patience = {"SHARDMILL_STORAGE_TIMEOUT": "0.5"}
        with services.environment(s3_service.variables(running.port) | patience):
            write_tree(s3_url, {"file": b"."})
            running.behaviour.unavailable = 1
            with pytest.raises(StorageError, match="the store"):
                asyncio.run(storage.stat(f"{s3_url}/file"))
    assert running.faults["unavailable"] > len(calls) == 1


def test_a_wrong_endpoint_or_bucket_is_named(store):
    url, _ = store
    with pytest.raises(StorageError, match="does not exist; check its name"):
        asyncio.run(storage.walk(f"{url}-missing"))
    nowhere = services.environment({**services.HERMETIC, "SHARDMILL_STORAGE_TIMEOUT": "0.2"})
    with nowhere, pytest.raises(StorageError, match="cannot reach the store; check"):
        asyncio.run(storage.walk(url))


@in_loop
async def test_a_cancelled_writer_leaves_no_object_and_no_upload(s3_service, s3_url):
    async def write():
        async with storage.create(f"{s3_url}/large", 2 * len(LARGE)) as writer:
            await writer.write(LARGE)
            await asyncio.Event().wait()

    writing = asyncio.ensure_future(write())
    await until(lambda: s3_service.unfinished_uploads(s3_url), writing)
    writing.cancel()
    await asyncio.wait([writing])
    assert s3_service.unfinished_uploads(s3_url) == []
    assert read_tree(s3_url) == {}


def test_only_the_chosen_dead_uploads_are_aborted(s3_service, s3_url):
    client = s3_service.client()
    for key in ("out/a b+ü&", "out/deep/b", "out/kept", "out2/a"):
        client.create_multipart_upload(Bucket=s3_url[5:], Key=key)
    store = storage.blob_store(s3_url)
    asyncio.run(store.abort_uploads(f"{s3_url}/out", lambda url: not url.endswith("kept")))
    assert sorted(s3_service.unfinished_uploads(s3_url)) == ["out/kept", "out2/a"]


def test_an_object_is_copied_inside_the_store_whatever_its_size(store, monkeypatch):
    url, _ = store
    monkeypatch.setattr(blob, "ONE_COPY_BYTES", 6 * MIB)
    monkeypatch.setattr(blob, "COPY_PART_BYTES", 5 * MIB)
    files = {"small": b"small", "large": LARGE}
    write_tree(f"{url}/from", files)
    for name in files:
        file = asyncio.run(storage.stat(f"{url}/from/{name}"))
        asyncio.run(storage.blob_store(url).copy(file, f"{url}/to/{name}"))
    assert read_tree(f"{url}/to") == files


@pytest.mark.parametrize("is_there", [False, True])
@in_loop
async def test_a_confirmed_write_never_replaces_what_came_after(store, is_there):
    url, _ = store
    bucket, answers = storage.blob_store(url), [True] * is_there

    async def confirm():
        if not answers:
            raise ShardmillError("displaced")
        await bucket.put(f"{url}/file", [b"of the next owner"])
        answers.pop()

    write_tree(url, {"file": b"old" if is_there else b"of the next owner"})
    with pytest.raises(ShardmillError, match="displaced"):
        await bucket.put(f"{url}/file", [b"late"], confirm)
    assert read_tree(url) == {"file": b"of the next owner"}


async def still_owner():
    pass


@pytest.mark.parametrize("fault", [None, "lose_answer"])
@in_loop
async def test_a_confirmed_write_makes_and_replaces_an_object(store, fault):
    url, through_proxy = store
    for data in (LARGE[: 16 * MIB], LARGE[1 : 16 * MIB], b""):
        with through_proxy(script=at_first_try(fault, "^PUT")):
            await storage.blob_store(url).put(f"{url}/file", [data], still_owner)
        assert read_tree(url) == {"file": data}


@pytest.fixture
def answering(gcs_service, monkeypatch):
    """Has conditional writes answered by a function, and returns whether each write was one."""

    def install(answer):
        put, were_conditional = gcs_service._put, []

        def scripted(request, objects, key):
            generation = request.headers["x-goog-if-generation-match"]
            were_conditional.append(generation is not None)
            return (generation and answer(generation, objects, key)) or put(request, objects, key)

        monkeypatch.setattr(gcs_service, "_put", scripted)
        return were_conditional

    return install


@pytest.mark.parametrize("is_there", [False, True])
@pytest.mark.parametrize("status", [501, 400])
@in_loop
async def test_a_store_that_refuses_conditions_is_written_without(
    gcs_url, answering, status, is_there
):
    write_tree(gcs_url, {"file": b"old"} if is_there else {})
    answering(lambda *_: gcs.error(status, "NotImplemented"))
    assert await storage.blob_store(gcs_url).put(f"{gcs_url}/file", [b"new"], still_owner)
    assert read_tree(gcs_url) == {"file": b"new"}


@in_loop
async def test_a_store_that_matches_no_version_keeps_the_other_condition(gcs_url, answering):
    write_tree(gcs_url, {"file": b"old"})
    answering(lambda generation, *_: generation != "0" and gcs.error(412, "PreconditionFailed"))
    assert not await storage.blob_store(gcs_url).put(f"{gcs_url}/file", [b"new"], still_owner)
    assert read_tree(gcs_url) == {"file": b"new"}


@pytest.mark.parametrize("trouble", ["replaced", "come and gone", "under way", "busy"])
@in_loop
async def test_no_conflict_or_outage_drops_the_condition(gcs_url, answering, trouble):
    def interfere(_generation, objects, key):
        if len(were_conditional) > 4:
            return None
        if trouble == "replaced":
            objects[key] = gcs.Stored(b"rival %d" % len(were_conditional))
        answers = {"under way": (409, "ConditionalRequestConflict"), "busy": (503, "SlowDown")}
        return gcs.error(*answers.get(trouble, (412, "PreconditionFailed")))

    were_conditional = answering(interfere)
    for name in "ab":
        assert not await storage.blob_store(gcs_url).put(f"{gcs_url}/{name}", [b"."], still_owner)
    assert were_conditional == [True] * 6
    assert read_tree(gcs_url) == {"a": b".", "b": b"."}


@pytest.mark.parametrize("answer", [(403, "AccessDenied"), (412, "PreconditionFailed")])
@in_loop
async def test_a_write_that_stays_blocked_fails_with_its_condition(gcs_url, answering, answer):
    were_conditional = answering(lambda *_: gcs.error(*answer))
    hasty = services.environment({"SHARDMILL_STORAGE_TIMEOUT": "0.5"})
    with hasty, pytest.raises(StorageError, match=f"{gcs_url}/file: "):
        await storage.blob_store(gcs_url).put(f"{gcs_url}/file", [b"."], still_owner)
    assert all(were_conditional)
    assert read_tree(gcs_url) == {}


def test_a_job_finds_out_once_that_a_store_takes_no_conditions(gcs_url, answering, tmp_path):
    def refuse(_generation, _objects, key):
        refused.add(key)
        return gcs.error(501, "NotImplemented")

    refused, files = set(), {"a.bin": b"a", "b.bin": b"b", "a.index": b"."}
    write_tree(tmp_path, files)
    answering(refuse)
    (warning,) = run(Copy(source=str(tmp_path), destination=f"{gcs_url}/out"))["warnings"]
    assert warning.startswith(f"{gcs_url}/out takes no conditional writes")
    assert [key.startswith("out/.shardmill-work/claim-") for key in refused] == [True]
    assert read_tree(f"{gcs_url}/out") == files


def test_a_key_with_a_control_character_is_named(s3_service, s3_url):
    s3_service.client().put_object(Bucket=s3_url[5:], Key="run/notes\x7f.txt")
    with pytest.raises(StorageError, match=r"the key 'run/notes\\x7f.txt' has .* rename it"):
        read_tree(f"{s3_url}/run")
    odd = f"{s3_url}/out\x01"
    for use in (storage.stat(odd), storage.walk(odd), storage.delete([odd])):
        with pytest.raises(StorageError, match=r"out\\x01': a key cannot hold such characters"):
            asyncio.run(use)


def test_more_requests_are_in_flight_to_a_distant_store(s3_service, s3_url):
    write_tree(s3_url, {"file": LARGE[:300]})
    file = asyncio.run(storage.stat(f"{s3_url}/file"))
    distant = proxy(s3_service.port, latency=0.2)
    with distant as running, services.environment(s3_service.variables(running.port)):
        ranges = [storage.ByteRange(file, offset, 1) for offset in range(file.size)]
        assert b"".join(asyncio.run(storage.read_ranges(ranges))) == LARGE[:300]
    assert LEAST_REQUESTS < running.most_in_flight <= MOST_REQUESTS
    assert requests_for(0.002) == LEAST_REQUESTS


def test_parts_are_within_s3s_limits_for_any_size():
    chance = random.Random(0)
    edges = [MOST_PARTS * n * MIB + step for n in (5, 8, 9, 16) for step in (-1, 0, 1)]
    for size in [0, *edges, *(int(2 ** chance.uniform(0, 45.5)) for _ in range(2000))]:
        part = part_bytes_for(size)
        assert 5 * MIB <= part <= 5 * GIB
        assert part * MOST_PARTS >= size
