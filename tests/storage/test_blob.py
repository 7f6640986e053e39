"""What only a blob store can get wrong: uploads in parts, and a network that fails."""

import asyncio
import random
import re
from contextlib import contextmanager

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import GIB, MIB
from shardmill_workers.storage import blob
from shardmill_workers.storage.base import MOST_PARTS, part_bytes_for
from shardmill_workers.storage.request_slots import LEAST_REQUESTS, MOST_REQUESTS, requests_for
from tests.support import services
from tests.support.files import read_tree, write_tree
from tests.support.jobs import in_loop, until
from tests.support.proxy import FAULTS, proxy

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


@in_loop
async def test_of_racing_conditional_writes_one_wins(store):
    url, _ = store
    bucket, lease, revision = storage.blob_store(url), f"{url}/lease", None
    assert await bucket.read_revision(lease) is None
    for turn in range(2):
        offers = [b"%d %d" % (turn, rival) for rival in range(6)]
        outcomes = await asyncio.gather(*(bucket.put_if(lease, one, revision) for one in offers))
        (winner,) = [pair for pair in zip(offers, outcomes, strict=True) if pair[1]]
        assert await bucket.put_if(lease, b"late", revision) is None
        assert await bucket.read_revision(lease) == winner
        revision = winner[1]


@in_loop
async def test_a_conditional_write_whose_answer_is_lost_has_won(store):
    url, through_proxy = store
    lease, revision = f"{url}/lease", None
    for data in (b"taken", b"renewed"):
        with through_proxy(script=at_first_try("lose_answer", "^PUT")) as running:
            revision = await storage.blob_store(url).put_if(lease, data, revision)
        assert running.faults["lose_answer"] == 1
        assert await storage.blob_store(url).read_revision(lease) == (data, revision)


@pytest.mark.parametrize("store", ["azure", "gcs"], indirect=True)  # MinIO does bring it back
@in_loop
async def test_a_removed_object_is_not_brought_back_by_a_conditional_write(store):
    url, _ = store
    bucket, lease = storage.blob_store(url), f"{url}/lease"
    revision = await bucket.put_if(lease, b"taken", None)
    await storage.delete([lease])
    assert await bucket.put_if(lease, b"renewed", revision) is None
    assert read_tree(url) == {}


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
