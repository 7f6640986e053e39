"""S3 as AWS and other clouds serve it: in regions, under policies, and by other addresses."""

import asyncio
import base64
import json
import random
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import blob
from shardmill_workers.storage.blob_clients import s3_access
from shardmill_workers.storage.s3_access import S3Access
from tests.support import checkpoints, services
from tests.support.files import read_tree, upload, write_tree
from tests.support.http_mock import Answer, forward, serving
from tests.support.jobs import in_loop, run, until
from tests.support.proxy import proxy
from tests.support.toy import Copy

SMALL = {"a.bin": b"first", "sub/b.bin": b"second", "a.index": b"marker"}
LARGE = {"large.index": random.Random(0).randbytes(17 * MIB)}
"""A marker is both uploaded and copied."""
NO_KEYS = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
CASE = "z2-plain-dp3"


@pytest.fixture(autouse=True)
def _copy_in_parts(monkeypatch):
    monkeypatch.setattr(blob, "ONE_COPY_BYTES", 6 * MIB)
    monkeypatch.setattr(blob, "COPY_PART_BYTES", 5 * MIB)


@pytest.fixture
def behind(s3_service, minio_url):
    """A context in which `refuse` sees each request first, and MinIO answers if it does not."""

    @contextmanager
    def context(refuse):
        def respond(request):
            return refuse(request) or forward(request, s3_service.port)

        with serving(respond) as port, services.environment(s3_service.variables(port)):
            yield f"http://127.0.0.1:{port}"

    return context


def error(status, code, more="", headers=None):
    return Answer(status, f"<Error><Code>{code}</Code>{more}</Error>".encode(), headers or {})


def policy(url, action="s3:*", **more):
    resources = [f"arn:aws:s3:::{url[5:]}{end}" for end in ("", "/*")]
    statement = {"Effect": "Allow", "Action": [action], "Resource": resources, **more}
    return {"Version": "2012-10-17", "Statement": [statement]}


def copy_job(source, destination):
    assert run(Copy(source=source, destination=destination))["warnings"] == []


@pytest.mark.parametrize("status", [301, 400], ids=["redirect", "global-endpoint"])
def test_each_bucket_is_asked_in_its_own_region(s3_service, minio_url, behind, status):
    write_tree(minio_url, SMALL | LARGE)
    other = s3_service.new_bucket()
    regions, turned_away = {minio_url[5:]: "eu-west-1", other[5:]: "ap-south-1"}, []

    def as_aws(request):
        region = regions[request.path.split("/")[1]]
        if f"/{region}/s3/aws4_request" in request.headers.get("Authorization", ""):
            return None
        turned_away.append(request)
        told = {"x-amz-bucket-region": region}  # and no Location
        if status == 301:
            return error(301, "PermanentRedirect", headers=told)
        return error(400, "AuthorizationHeaderMalformed", f"<Region>{region}</Region>", told)

    with behind(as_aws):
        copy_job(minio_url, f"{other}/out")
        assert len(turned_away) < 12
        storage.forget_stores()  # a new worker may begin with any request
        assert asyncio.run(storage.stat(f"{minio_url}/a.bin")).size == 5
        write_tree(f"{other}/again", LARGE)
    assert read_tree(f"{other}/out") == SMALL | LARGE
    assert read_tree(f"{other}/again") == LARGE


def test_a_region_that_is_not_told_is_asked_of_the_user(minio_url, behind):
    moved = behind(lambda _: error(301, "PermanentRedirect"))
    with moved, pytest.raises(StorageError, match="another region; set AWS_REGION"):
        read_tree(minio_url)


@pytest.mark.parametrize(
    ("endpoint", "moved"),
    [
        (None, "https://s3.eu-west-1.amazonaws.com"),
        ("https://s3.amazonaws.com", "https://s3.eu-west-1.amazonaws.com"),
        ("https://s3.us-gov-west-1.amazonaws.com/", "https://s3.eu-west-1.amazonaws.com"),
        (
            "https://s3.dualstack.us-east-2.amazonaws.com",
            "https://s3.dualstack.eu-west-1.amazonaws.com",
        ),
        ("https://s3.us-east-2.example.com", "https://s3.us-east-2.example.com"),
    ],
)
def test_only_aws_addresses_follow_the_region(endpoint, moved):
    assert S3Access("b", endpoint=endpoint).in_its_region("eu-west-1", 1).service_address() == moved


@pytest.mark.parametrize("skips_signature", ["", "true"])
def test_a_public_source_goes_to_a_private_bucket(s3_service, minio_url, skips_signature):
    write_tree(minio_url, SMALL)
    public = policy(minio_url, "s3:GetObject", Principal="*")
    public["Statement"] += policy(minio_url, "s3:ListBucket", Principal="*")["Statement"]
    s3_service.client().put_bucket_policy(Bucket=minio_url[5:], Policy=json.dumps(public))
    private, skipping = s3_service.new_bucket(), {"AWS_SKIP_SIGNATURE": skips_signature or None}
    with services.environment(s3_service.restricted_keys(policy(private)) | skipping):
        assert asyncio.run(storage.stat(f"{minio_url}/absent")) is None
        copy_job(minio_url, f"{private}/out")
        assert read_tree(f"{private}/out") == SMALL
    with services.environment(NO_KEYS | skipping):
        assert read_tree(minio_url) == SMALL
        cause = "access denied" if skips_signature else "found no AWS credentials"
        with pytest.raises(StorageError, match=cause):
            read_tree(private)


@pytest.fixture
def team(s3_service, minio_url):
    """A folder, and a user with the policy that the manual gives for it."""
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    least = re.search(r"(?s)```json\n(.*?)```", manual)[1].replace("BUCKET", minio_url[5:])
    return f"{minio_url}/team", services.environment(s3_service.restricted_keys(json.loads(least)))


def test_the_least_policy_is_enough_and_allows_no_more(s3_service, minio_url, team, tmp_path):
    folder, as_member = team
    write_tree(minio_url, {"other/secret": b"."})
    write_tree(tmp_path / "large", LARGE)
    upload(checkpoints.source(CASE), folder)
    with as_member:
        for overwrite in (False, True):
            result = checkpoints.convert(folder, f"{folder}/universal", overwrite=overwrite)
            assert not [warning for warning in result["warnings"] if "denied" in warning]
        checkpoints.verify(folder, f"{folder}/universal")
        write_tree(tmp_path / "out", read_tree(f"{folder}/universal"))
        copy_job(f"{tmp_path}/large", f"{folder}/large")
        s3_service.client().create_multipart_upload(Bucket=minio_url[5:], Key="team/dead")
        asyncio.run(storage.blob_store(folder).abort_uploads(folder, lambda _: True))
        for outside in (storage.stat(f"{minio_url}/other/secret"), storage.walk(minio_url)):
            with pytest.raises(StorageError, match="access denied"):
                asyncio.run(outside)
    checkpoints.assert_universal_is_true(tmp_path / "out", CASE)
    assert s3_service.unfinished_uploads(minio_url) == []


def test_the_folder_that_a_policy_names_can_be_the_destination(team, tmp_path):
    folder, as_member = team
    write_tree(tmp_path, SMALL)
    with as_member:
        assert asyncio.run(storage.stat(folder)) is None
        copy_job(str(tmp_path), folder)
        assert read_tree(folder) == SMALL


def test_a_denied_file_is_told_from_a_missing_one(minio_url, behind):
    """AWS answers 403 for both, unless the whole bucket may be listed."""
    write_tree(minio_url, {"team/denied": b"."})
    with behind(lambda request: request.method == "HEAD" and Answer(403)):
        assert asyncio.run(storage.stat(f"{minio_url}/team/missing")) is None
        with pytest.raises(StorageError, match="team/denied: access denied"):
            asyncio.run(storage.stat(f"{minio_url}/team/denied"))


def test_a_profile_can_ask_for_virtual_hosted_addresses(minio_url, behind, tmp_path):
    write_tree(tmp_path / "source", SMALL | LARGE)
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = http://{services.VIRTUAL_HOST}\n"
        "s3 =\n  addressing_style = virtual\n"
    )

    def demand_virtual_host(request):
        is_right = request.headers["Host"] == f"{minio_url[5:]}.{services.VIRTUAL_HOST}"
        return None if is_right else error(400, "PathStyleRequestNotAllowed")

    chosen = {"AWS_CONFIG_FILE": f"{tmp_path}/config", "AWS_ENDPOINT_URL": None}
    with behind(demand_virtual_host) as address:
        # Not every resolver knows the names below localhost, so the mock is also the proxy.
        proxied = dict.fromkeys(services.LOOPBACK_ONLY, address)
        with services.environment(chosen | proxied | dict.fromkeys(["no_proxy", "NO_PROXY"])):
            copy_job(f"{tmp_path}/source", f"{minio_url}/out")
    assert read_tree(f"{minio_url}/out") == SMALL | LARGE


def test_each_bucket_can_be_on_its_own_service(s3_service, minio_url, behind, tmp_path):
    write_tree(minio_url, SMALL | LARGE)
    other = s3_service.new_bucket()
    keys = s3_service.restricted_keys(policy(other)).items()
    (tmp_path / "config").write_text(
        f"[profile there]\nendpoint_url = {s3_service.endpoint}\n"
        + "".join(f"{name.lower()} = {value}\n" for name, value in keys)
        + "[profile aws]\nregion = eu-north-1\n"
    )
    chosen = {
        "AWS_CONFIG_FILE": f"{tmp_path}/config",
        "SHARDMILL_S3_PROFILES": f"aws-*=aws, {other[5:]}=there",
        **s3_service.restricted_keys(policy(minio_url)),
    }
    with behind(lambda r: other[5:] in r.path and error(404, "NoSuchBucket")) as address:
        with services.environment(chosen | {"AWS_ENDPOINT_URL_S3": address}):
            copy_job(minio_url, f"{other}/out")
            assert s3_access("aws-runs").service_address() == "https://s3.eu-north-1.amazonaws.com"
        mistyped = services.environment({"SHARDMILL_S3_PROFILES": "there"})
        with mistyped, pytest.raises(StorageError, match="must be bucket=profile"):
            read_tree(other)
    assert read_tree(f"{other}/out") == SMALL | LARGE


def test_a_busy_answer_for_one_key_of_a_deletion_is_retried(minio_url, behind):
    write_tree(minio_url, SMALL)
    codes = ["AccessDenied", "InternalError"]

    def refuse_one_key(request):
        if "delete" not in request.query or not codes:
            return None
        fields = f"<Key>a.bin</Key><Code>{codes.pop()}</Code><Message>No.</Message>"
        return Answer(200, f"<DeleteResult><Error>{fields}</Error></DeleteResult>".encode())

    with behind(refuse_one_key), pytest.raises(StorageError, match="access denied"):
        asyncio.run(storage.delete([f"{minio_url}/a.bin"]))
    assert not codes


def test_a_copy_in_parts_outlasts_a_lost_answer(s3_service, minio_url):
    write_tree(minio_url, LARGE)
    file, faults = asyncio.run(storage.stat(f"{minio_url}/large.index")), ["lose_answer"]

    def script(line):
        return faults.pop() if faults and re.match(r"POST .*\?uploadId", line) else None

    with proxy(s3_service.port, script=script) as running:  # noqa: SIM117
        with services.environment(s3_service.variables(running.port)):
            asyncio.run(storage.blob_store(minio_url).copy(file, f"{minio_url}/to/large.index"))
    assert not faults
    assert read_tree(f"{minio_url}/to") == LARGE


@in_loop
async def test_a_cancelled_copy_in_parts_leaves_nothing(s3_service, minio_url):
    write_tree(minio_url, LARGE)
    file = await storage.stat(f"{minio_url}/large.index")
    slow = proxy(s3_service.port, script=lambda line: "reset" if "partNumber=2" in line else None)
    with slow as running, services.environment(s3_service.variables(running.port)):
        copying = asyncio.ensure_future(storage.blob_store(minio_url).copy(file, f"{minio_url}/to"))
        await until(lambda: running.faults, copying)
        copying.cancel()
        await asyncio.wait([copying])
    assert s3_service.unfinished_uploads(minio_url) == []
    assert read_tree(minio_url) == LARGE


def test_a_copy_in_parts_is_encrypted_and_paid_for_as_other_writes_are(behind):
    key, seen = base64.b64encode(b"k" * 32).decode(), []

    def record(request):
        seen.append(request.headers)
        return Answer(200, b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>")

    settings = {
        "AWS_SERVER_SIDE_ENCRYPTION": "sse-c",
        "AWS_SSE_CUSTOMER_KEY_BASE64": key,
        "AWS_REQUEST_PAYER": "true",
    }
    with behind(record), services.environment(settings):
        file = storage.FileInfo("s3://bucket/from", 7 * MIB, "")
        asyncio.run(storage.blob_store(file.location).copy(file, "s3://bucket/to"))
    assert [headers["x-amz-request-payer"] for headers in seen] == ["requester"] * 3
    assert {headers["x-amz-server-side-encryption-customer-key"] for headers in seen} == {key}
    assert seen[1]["x-amz-copy-source-server-side-encryption-customer-key"] == key
