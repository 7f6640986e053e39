"""What Azure does and Azurite does not: a batch that is partly refused, and a copy that lasts."""

import asyncio
from contextlib import contextmanager

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from tests.support import services
from tests.support.files import read_tree, write_tree
from tests.support.http_mock import Answer, forward, serving


@pytest.fixture
def behind(azure_service):
    @contextmanager
    def context(intercept, timeout=30):
        def respond(request):
            return intercept(request) or forward(request, azure_service.port)

        patience = {"SHARDMILL_STORAGE_TIMEOUT": str(timeout)}
        with (
            serving(respond) as port,
            services.environment(azure_service.variables(port) | patience),
        ):
            yield

    return context


def in_batches(statuses):
    """Blob Batch accepts the request, and tells in its answer what became of each blob."""

    def intercept(request):
        if request.query.get("comp") != "batch" or not statuses:
            return None
        part = "Content-Type: application/http\r\nContent-ID: 0\r\n\r\n"
        part += f"HTTP/1.1 {statuses.pop()}\r\nContent-Length: 0\r\n\r\n"
        body = f"--batchresponse_1\r\n{part}\r\n--batchresponse_1--\r\n".encode()
        return Answer(202, body, {"Content-Type": "multipart/mixed; boundary=batchresponse_1"})

    return intercept


def test_a_blob_that_is_busy_in_a_batch_is_deleted_later(azure_url, behind):
    write_tree(azure_url, {"gone": b".", "kept": b"."})
    statuses = ["503 The server is busy.", "500 Operation could not be completed."]
    with behind(in_batches(statuses)):
        asyncio.run(storage.delete([f"{azure_url}/gone"]))
    assert not statuses
    denied = behind(in_batches(["403 This request is not authorized."]))
    with denied, pytest.raises(StorageError, match=r"kept: access denied \(403\)"):
        asyncio.run(storage.delete([f"{azure_url}/kept"]))
    assert read_tree(azure_url) == {"kept": b"."}


def pending(heads, earlier_copies=0):
    """Copy Blob leaves an empty blob until it ends, and takes no second copy meanwhile."""
    left = {"HEAD": heads, "PUT": earlier_copies}

    def intercept(request):
        if not left.get(request.method):
            return None
        left[request.method] -= 1
        if request.method == "PUT":
            return Answer(409, b"<Error><Code>PendingCopyOperation</Code></Error>")
        return Answer(200, b"", {"ETag": '"0x1"', "Last-Modified": "Mon, 05 Jan 2026 10:00:00 GMT"})

    return intercept, left


def test_a_copy_waits_for_an_earlier_one_and_for_its_own_end(azure_url, behind):
    write_tree(azure_url, {"from": b"new", "to": b"old"})
    file = asyncio.run(storage.stat(f"{azure_url}/from"))
    intercept, left = pending(heads=2, earlier_copies=2)
    with behind(intercept):
        asyncio.run(storage.blob_store(azure_url).copy(file, f"{azure_url}/to"))
    assert left == {"HEAD": 0, "PUT": 0}
    assert read_tree(azure_url) == {"from": b"new", "to": b"new"}
    never = behind(pending(heads=1000)[0], timeout=0.5)
    with never, pytest.raises(StorageError, match="to: the store did not finish copying it"):
        asyncio.run(storage.blob_store(azure_url).copy(file, f"{azure_url}/to"))
