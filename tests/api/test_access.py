"""Roots, hosts, origins, tokens and TLS."""

import datetime
import ipaddress
import json

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shardmill import APIError, Client, DaemonUnreachableError
from shardmill.api.guard import Policy
from shardmill.api.tokens import Tokens
from shardmill_workers.errors import UsageError
from tests.support.daemon import Daemon
from tests.support.scripted import MAIN

WRITER, READER = "token-of-the-writer", "token-of-the-reader"


def refusal(client, kind, **fields):
    with pytest.raises(APIError) as caught:
        client.submit(kind, **fields)
    return caught.value.status, *caught.value.errors


def test_locations_outside_the_roots_are_refused(daemon, tmp_path):
    (daemon.folder / "link").symlink_to(tmp_path)
    (daemon.folder / "dangling").symlink_to(tmp_path / "new")
    outside = [tmp_path, "..", "a/../..", "link/a", "dangling", f"{daemon.folder}-2", "s3://bucket"]
    for location in outside:
        for field in ("source", "destination", "tp_patterns"):
            fields = {"source": "a", "destination": "b", field: location}
            assert refusal(daemon.client, "convert", **fields) == (403, field)
    fields = {"source": "a", "destination": "b", "tokenizer": tmp_path}
    assert refusal(daemon.client, "preprocess", **fields) == (403, "tokenizer")


def test_a_link_inside_a_source_cannot_lead_out_of_the_roots(daemon, tmp_path):
    (tmp_path / "secret").write_text("classified")
    (daemon.folder / "run").mkdir()
    (daemon.folder / "run/latest").symlink_to(tmp_path / "secret")
    job = daemon.run("inspect", source="run")
    assert "outside the daemon's roots" in job.error.detail
    assert "classified" not in job.model_dump_json()


@pytest.mark.parametrize("destination", [".", ".shardmill-state", ".shardmill-state/jobs.sqlite3"])
def test_no_job_overwrites_the_daemons_state(daemon, destination):
    fields = {"destination": destination, "overwrite": True}
    assert refusal(daemon.client, "scripted", **fields) == (403, "destination")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1234", 200),
        ("[::1]", 200),
        ("LOCALHOST.", 200),
        ("rebound.example", 400),
        ("127.0.0.1.example", 400),
        ("localhost@example", 400),
    ],
)
def test_only_known_host_headers_are_answered(daemon, host, status):
    for path in ("/v1/jobs", "/healthz"):
        assert daemon.http.get(path, headers={"Host": host}).status_code == status


def test_a_page_on_another_origin_cannot_submit(daemon, name):
    def post(**headers):
        body = json.dumps({"kind": "scripted", "destination": name})
        headers = {"content-type": "application/json", **headers}
        return daemon.http.post("/v1/jobs", content=body, headers=headers).status_code

    for origin in ("https://other.example", "null", "http://127.0.0.1:1"):
        assert post(origin=origin) == 403
    assert post(**{"sec-fetch-site": "same-site"}) == 403
    assert post(**{"content-type": "text/plain"}) == 415
    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    preflight = daemon.http.options("/v1/jobs", headers=asking)
    assert "access-control-allow-origin" not in preflight.headers
    assert post(origin=daemon.url) == 202


def test_probes_pass_under_any_name_when_there_are_tokens():
    policy = Policy(Tokens([WRITER]), ["mill.example"])
    headers = [(b"host", b"pod.example"), (b"authorization", f"Bearer {WRITER}".encode())]
    scope = {"method": "GET", "headers": headers}
    assert policy.refusal({**scope, "path": "/readyz"}) is None
    assert policy.refusal({**scope, "path": "/v1/jobs"}).status_code == 400


def test_tokens_are_read_only_or_read_write(tmp_path):
    flags = ["--read-token", READER, "--allowed-host", "mill.example", "--access-log"]
    with (
        Daemon(tmp_path, *flags, token=WRITER, module=MAIN) as daemon,
        httpx.Client(base_url=daemon.url, headers={"Host": "mill.example"}) as anonymous,
        Client(daemon.url, READER) as reader,
    ):
        job = daemon.run("scripted", destination="out")
        assert reader.get(job).state == "succeeded"
        for change in (reader.cancel, reader.retry, reader.delete):
            with pytest.raises(APIError, match="read-only"):
                change(job)
        assert refusal(reader, "scripted", destination="other") == (403,)
        wrong = [f"Bearer {WRITER[:-1]}", f"Bearer {WRITER}x", f"Basic {WRITER}", b"Bearer \xff"]
        for path in ("/v1/jobs", f"/v1/jobs/{job.id}", "/%761/jobs", "/metrics"):
            for headers in [{}, *({"Authorization": value} for value in wrong)]:
                response = anonymous.get(path, headers=headers)
                assert response.status_code == 401
                assert response.headers["WWW-Authenticate"].startswith("Bearer")
        for path in ("/healthz", "/readyz", "/openapi.json", "/", f"/healthz?token={WRITER}"):
            assert anonymous.get(path).status_code == 200
    assert "GET /healthz?token=[redacted]" in daemon.log
    assert WRITER not in daemon.log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_people_save_it(tmp_path, encoding):
    text = "a#1\r\n\r\n# café\r\n  b\tread-only  # Prometheus\r\nc read-write"
    (tmp_path / "tokens").write_bytes(text.encode(encoding))
    tokens = Tokens(file=str(tmp_path / "tokens"))
    found = [tokens.access_of(token) for token in ("a#1", "b", "c", "a", "")]
    assert found == ["read-write", "read-only", "read-write", None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "no token"),
        ("a\nhunter2 readonly", "line 2"),
        ("a\na read-only", "both"),
        ("hunter2\n read-only", "line 2"),  # echo "$READER read-only", with READER unset
        ("hunter2\nREAD_WRITE", "line 2"),
        ("[read-only]\nhunter2", "line 1"),
        ("readers:\n  hunter2", "line 1"),
        ("hunter2\n${READER} read-only", "line 2"),
        ("$WRITER", "line 1"),
        ("hunter2,read-only", "line 1: .* meant to be read-only"),
        ("read-only=hunter2", "line 1: .* meant to be read-only"),
        ("hunter2 # read-only", "line 1: .* meant to be read-only"),
        ("a\n# Read-only tokens:\n\nhunter2", "line 4: .* meant to be read-only"),
    ],
)
def test_a_doubtful_token_file_is_refused(tmp_path, text, message):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(UsageError, match=message) as caught:
        Tokens(file=str(tmp_path / "tokens"))
    assert "hunter2" not in str(caught.value)


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )


def test_tls(tmp_path):
    write_certificate(tmp_path)
    flags = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    with Daemon(tmp_path, *flags, ca_file=tmp_path / "cert.pem") as daemon:
        assert daemon.url.startswith("https://")
        assert daemon.client.list().jobs == []
        for source in ("key.pem", ".", "*.pem", "**/k*"):
            assert refusal(daemon.client, "merge", source=source, destination="a") == (
                403,
                "source",
            )
        assert daemon.client.submit("merge", source="*/*.idx", destination="a").id
        with Client(daemon.url) as wary, pytest.raises(DaemonUnreachableError, match="--ca-file"):
            wary.list()
    assert "key.pem is under a root" in daemon.log
