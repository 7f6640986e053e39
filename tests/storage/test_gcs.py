"""Google Cloud Storage, on a mock of its XML API."""

import asyncio
import gzip
import json
import random
from urllib.parse import parse_qs

import pytest

from shardmill_workers import storage
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import StorageError
from shardmill_workers.pipeline.runner import JobControl
from shardmill_workers.sizes import MIB
from tests.support import checkpoints, services
from tests.support.files import read_tree, upload, write_tree
from tests.support.gcs import Stored
from tests.support.http_mock import Answer, serving
from tests.support.jobs import in_loop, shardmill, start, stop, until
from tests.support.toy import Copy, Script

LARGE = random.Random(0).randbytes(17 * MIB)


def test_a_checkpoint_is_converted_and_then_replaced(gcs_url, tmp_path):
    for case, flags in [("gpt2-z3-dp2", []), ("z2-plain-dp3", ["--overwrite"])]:
        source = upload(checkpoints.source(case), f"{gcs_url}/{case}")
        done = shardmill("convert", source, f"{gcs_url}/out", *flags)
        assert done.returncode == 0, done.stderr
        write_tree(tmp_path / case, read_tree(f"{gcs_url}/out"))
        checkpoints.assert_universal_is_true(tmp_path / case, case)


@in_loop
async def test_a_suspended_job_goes_on_and_leaves_no_upload(gcs_service, gcs_url, tmp_path):
    files = {"a.bin": LARGE + b".", "b.bin": LARGE, "c.index": b"marker"}
    write_tree(f"{gcs_url}/in", files)
    script = Script(tmp_path)
    request = Copy(source=f"{gcs_url}/in", destination=f"{gcs_url}/out", script=script)
    script.order("hold", "b.bin")
    job = start(request, InlineEngine(1), control := JobControl("job"))
    await until(script.holding, job)
    await stop(job, control)
    script.release()
    await start(request, InlineEngine(1))
    assert script.started() == ["a.bin", "b.bin", "b.bin", "c.index"]
    assert read_tree(f"{gcs_url}/out") == files
    assert gcs_service.uploads == {}


def test_an_object_that_gcs_will_not_copy_goes_through_this_machine(gcs_service, gcs_url):
    write_tree(gcs_url, {"from": LARGE})
    gcs_service.largest_copy = MIB
    file = asyncio.run(storage.stat(f"{gcs_url}/from"))
    asyncio.run(storage.blob_store(gcs_url).copy(file, f"{gcs_url}/to"))
    assert gcs_service.buckets[gcs_url[5:]]["to"].data == LARGE


def test_an_object_that_gcs_would_decompress_is_refused_with_the_remedy(gcs_service, gcs_url):
    gcs_service.buckets[gcs_url[5:]]["a.jsonl"] = Stored(gzip.compress(b"{}\n" * 999), "gzip")
    (listed,) = asyncio.run(storage.walk(gcs_url))
    for use in (storage.stat(listed.location), storage.read(listed), storage.read(listed, 1, 5)):
        with pytest.raises(StorageError, match=r"a\.jsonl: .*Content-Encoding: gzip.*--clear-cont"):
            asyncio.run(use)


@pytest.fixture
def federation(gcs_service, gcs_url, tmp_path):
    """The file of a workload's identity, and Google's service that trades it for tokens."""

    def exchange(request):
        asked = parse_qs(request.body.decode())
        if asked["subject_token"] != ["hunter2"] or "cloud-platform" not in asked["scope"][0]:
            refusal = {"error": "invalid_grant", "error_description": asked["subject_token"][0]}
            return Answer(400, json.dumps(refusal).encode())
        issued.append(f"token-{len(issued)}")
        gcs_service.token = issued[-1]
        return Answer(200, json.dumps({"access_token": issued[-1], "expires_in": 200}).encode())

    issued, gcs_service.token = [], "none yet"
    (identity := tmp_path / "identity").write_text("hunter2")
    chosen = {
        "GOOGLE_APPLICATION_CREDENTIALS": str(file := tmp_path / "credentials.json"),
        "GOOGLE_SERVICE_ACCOUNT_KEY": None,
    }
    with serving(exchange) as port, services.environment(chosen | services.LOOPBACK_ONLY):
        pool = "projects/1/locations/global/workloadIdentityPools/pool/providers/cluster"
        settings = {
            "type": "external_account",
            "audience": f"//iam.googleapis.com/{pool}",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://127.0.0.1:{port}/v1/token",
            "credential_source": {"file": str(identity)},
        }
        file.write_text(json.dumps(settings))
        yield file, identity, issued


def test_a_federated_identity_is_used_and_its_token_renewed(gcs_service, gcs_url, federation):
    _, _, issued = federation
    write_tree(gcs_url, {"file": b"data"})
    before = len(issued)
    assert read_tree(gcs_url) == {"file": b"data"}
    assert len(issued) > before > 0
    asyncio.run(storage.blob_store(gcs_url).multipart.begin(f"{gcs_url}/large"))
    assert len(gcs_service.uploads) == 1


@pytest.mark.parametrize(
    ("spoilt", "text", "cause"),
    [
        (1, "hunter2-expired", r"got no token with the file in \w+ \(invalid_grant\)"),
        (0, '{"type": "external_account", "secret": "hunter2"}', "lacks a field"),
        (0, "hunter2", "is not JSON"),
    ],
)
def test_a_bad_identity_is_named_and_not_shown(gcs_url, federation, spoilt, text, cause):
    federation[spoilt].write_text(text)
    with pytest.raises(StorageError, match=f"cannot use {gcs_url}: .*{cause}") as raised:
        read_tree(gcs_url)
    assert "hunter2" not in str(raised.value)
