"""Real services on loopback, for tests and benchmarks. Programs are looked for on PATH."""

import base64
import hashlib
import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import formatdate

from shardmill_workers import storage

ACCESS_KEY, SECRET_KEY = "test", "testtest-secret"
AZURE_ACCOUNT, AZURE_KEY = "shardmill", base64.b64encode(b"not a real account key").decode()

VIRTUAL_HOST = "s3.localhost"
"""MinIO takes what comes before this in a request's host for the bucket."""

_CLOUD_PREFIXES = ("AWS_", "AZURE_", "AZURITE_", "GOOGLE_", "IDENTITY_ENDPOINT", "SERVICE_ACCOUNT")
_CLOUD_PREFIXES += ("SHARDMILL_S3_",)
_NOWHERE = "http://127.0.0.1:1"

HERMETIC = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": _NOWHERE,
    "AWS_ALLOW_HTTP": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": _NOWHERE,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT,
    "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
    "AZURE_STORAGE_ENDPOINT": f"{_NOWHERE}/{AZURE_ACCOUNT}",
    "AZURE_MSI_ENDPOINT": _NOWHERE,
    "AZURE_ALLOW_HTTP": "true",
    "GOOGLE_BASE_URL": _NOWHERE,
    "GCE_METADATA_HOST": _NOWHERE.removeprefix("http://"),
    "GCE_METADATA_IP": _NOWHERE.removeprefix("http://"),
    "GOOGLE_SERVICE_ACCOUNT_KEY": (
        '{"disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}'
    ),
}
"""Dummy credentials and a closed loopback port for every cloud."""

LOOPBACK_ONLY = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], _NOWHERE)
"""For libraries with hosts of their own built in: a request to any other host goes nowhere."""


class MissingServiceError(Exception):
    """A program is not installed. Tests skip on it."""


def find_program(name):
    if (path := shutil.which(name)) is None:
        raise MissingServiceError(f"{name} is not on PATH")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def environment(variables):
    """Set variables (None: unset) for this process's stores and for processes started inside."""

    def apply(values):
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        storage.forget_stores()

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


def hermetic_cloud():
    """Hide the user's cloud settings, so that nothing reaches an account or a metadata address."""
    hidden = dict.fromkeys(name for name in os.environ if name.startswith(_CLOUD_PREFIXES))
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = ",".join(filter(None, ["127.0.0.1", "localhost", exempt]))
    return environment({**hidden, **HERMETIC, "no_proxy": direct, "NO_PROXY": direct})


def _request(port, method, path, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request(method, path, headers=headers or {})
        return connection.getresponse().status
    finally:
        connection.close()


def _becomes_ready(process, port, path):
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if _request(port, "GET", path) < 500:
                return True
        except (OSError, http.client.HTTPException):
            pass
        time.sleep(0.05)
    return False


@contextmanager
def _server(command, variables, ready_path, parent):
    """Run `command(port, folder)` until it answers, and yield its port."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile() as log:
        for _ in range(3):  # another process may take the port first
            port = free_port()
            process = subprocess.Popen(
                command(port, folder),
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                if _becomes_ready(process, port, ready_path):
                    yield port
                    return
            finally:
                process.kill()
                process.wait()
        log.seek(0)
        raise RuntimeError(f"{process.args[0]} did not start:\n{log.read().decode()[-2000:]}")


@dataclass(frozen=True)
class S3Service:
    name: str
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def variables(self, port=None):
        """The environment that reaches this service, or a proxy before it on `port`."""
        return {**HERMETIC, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}"}

    def client(self, service="s3"):
        """botocore's client: a view of the store that owes nothing to shardmill."""
        import botocore.session

        return botocore.session.get_session().create_client(
            service,
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
        )

    def restricted_keys(self, policy):
        """The variables of a user whom MinIO holds to an IAM policy."""
        role = {"RoleArn": "arn:aws:iam::000000000000:role/test", "RoleSessionName": "test"}
        keys = self.client("sts").assume_role(**role, Policy=json.dumps(policy))["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def new_bucket(self):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        bucket = f"test-{uuid.uuid4().hex[:12]}"
        request = AWSRequest("PUT", f"{self.endpoint}/{bucket}")
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        status = _request(self.port, "PUT", f"/{bucket}", dict(request.headers))
        assert status == 200, f"{self.name} answered {status}"
        return f"s3://{bucket}"

    def unfinished_uploads(self, url):
        """The keys of the multipart uploads that are open in a URL's bucket."""
        client = self.client()

        def keys(prefix):
            listing = client.list_multipart_uploads(Bucket=url.split("/")[2], Prefix=prefix)
            return {upload["Key"] for upload in listing.get("Uploads", [])}

        # Without a prefix, MinIO lists the uploads of all its buckets.
        return sorted(key for key in keys("") if key in keys(key))


@dataclass(frozen=True)
class AzureService:
    port: int

    def variables(self, port=None):
        endpoint = f"http://127.0.0.1:{port or self.port}/{AZURE_ACCOUNT}"
        return {"AZURE_STORAGE_ENDPOINT": endpoint}

    def new_bucket(self):
        container = f"test-{uuid.uuid4().hex[:12]}"
        path = f"/{AZURE_ACCOUNT}/{container}"
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        signed = "\n".join([*lines, f"/{AZURE_ACCOUNT}{path}", "restype:container"])
        digest = hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), hashlib.sha256)
        headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(digest).decode()}"
        status = _request(self.port, "PUT", f"{path}?restype=container", headers)
        assert status == 201, f"Azurite answered {status}"
        return f"az://{container}"


@contextmanager
def minio(parent=None):
    """Run MinIO, with its data in a temporary folder under `parent`."""
    program = find_program("minio")
    variables = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_DOMAIN": VIRTUAL_HOST,
    }

    def command(port, folder):
        return [program, "server", folder, "--address", f"127.0.0.1:{port}", "--quiet"]

    with _server(command, variables, "/minio/health/cluster", parent) as port:
        yield S3Service("minio", port)


@contextmanager
def moto():
    def command(port, _folder):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]

    with _server(command, {}, "/moto-api/", None) as port:
        yield S3Service("moto", port)


def s3(parent=None):
    """MinIO, or moto where MinIO is not installed and not required."""
    return minio(parent) if shutil.which("minio") or services_required() else moto()


@contextmanager
def azurite():
    program = find_program("azurite-blob")

    def command(port, folder):
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", folder]
        return [program, *address, "--disableTelemetry", "--skipApiVersionCheck", "--silent"]

    with _server(command, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}, "/", None) as port:
        yield AzureService(port)


def services_required():
    return os.environ.get("SHARDMILL_REQUIRE_SERVICES") == "1"


def require_program(name):
    """Return a program's path, or skip the running test."""
    import pytest

    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")
