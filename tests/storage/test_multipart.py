"""The requests that obstore lacks are signed with whatever credentials it would use."""

import asyncio
import base64
import hmac
import json
import ssl
from datetime import UTC, datetime
from ipaddress import ip_address
from urllib.parse import urlencode

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from google.auth import jwt

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.storage.blob_errors import DeniedError
from tests.support import services
from tests.support.files import read_tree
from tests.support.http_mock import forward, serving

NAME = "a b+ü&%41/c"


def upload_to(url):
    async def upload():
        multipart = storage.blob_store(url).multipart
        begun = await multipart.begin(f"{url}/{NAME}")
        await multipart.complete(begun, [await multipart.put_part(begun, 1, [b"one ", b"part"])])

    assert storage.traits(url).shares_uploads
    asyncio.run(upload())


@pytest.mark.parametrize("signs_bodies", [False, True])
def test_s3_signs_bodies_when_asked_to(s3_service, minio_url, signs_bodies):
    hashes = set()

    def respond(request):
        hashes.add(request.headers["X-Amz-Content-SHA256"])
        return forward(request, s3_service.port)

    chosen = {"AWS_UNSIGNED_PAYLOAD": "false" if signs_bodies else None}
    with serving(respond) as port, services.environment(s3_service.variables(port) | chosen):
        upload_to(minio_url)
    assert ("UNSIGNED-PAYLOAD" not in hashes) == signs_bodies
    assert read_tree(minio_url) == {NAME: b"one part"}


@pytest.fixture
def own_authority(tmp_path):
    """A server's TLS context, and the file of the certificate that it has signed itself."""
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string("CN=store")
    times = datetime(2020, 1, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *times)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, SHA256())
    )
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (file := tmp_path / "store.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file, tmp_path / "key.pem")
    return context, str(file)


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_needs_a_trusted_certificate(s3_service, minio_url, own_authority, variable):
    context, file = own_authority
    with (
        serving(lambda request: forward(request, s3_service.port), context) as port,
        services.environment({"AWS_ENDPOINT_URL": f"https://127.0.0.1:{port}"}),
    ):
        with pytest.raises(StorageError, match="certificate is not trusted"):
            upload_to(minio_url)
        with services.environment({variable: file}):
            upload_to(minio_url)
    assert read_tree(minio_url) == {NAME: b"one part"}


def test_a_wrong_key_is_named_and_not_shown(minio_url):
    wrong = services.environment({"AWS_SECRET_ACCESS_KEY": "hunter2"})
    with wrong, pytest.raises(DeniedError, match="check the credentials") as raised:
        upload_to(minio_url)
    assert "hunter2" not in str(raised.value)
    assert "127.0.0.1" not in str(raised.value)


def test_azure_takes_a_shared_access_signature(azure_url):
    fields = {"sp": "rwl", "ss": "b", "srt": "co", "st": "", "se": "2999-01-01T00:00:00Z"}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    signed = "\n".join([services.AZURE_ACCOUNT, *fields.values(), ""]).encode()
    fields["sig"] = base64.b64encode(
        hmac.digest(base64.b64decode(services.AZURE_KEY), signed, "sha256")
    )
    token = "?" + urlencode({name: value for name, value in fields.items() if value})
    with services.environment(
        {"AZURE_STORAGE_ACCOUNT_KEY": None, "AZURE_STORAGE_SAS_TOKEN": token}
    ):
        upload_to(azure_url)
    assert read_tree(azure_url) == {NAME: b"one part"}


def test_a_google_service_account_signs_its_own_token(gcs_service, gcs_url):
    key, pem, tokens = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM, []
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "private_key": private.decode(),
        "private_key_id": "1",
        "client_email": "jobs@example.com",
        "token_uri": "http://127.0.0.1:1",
    }

    def respond(request):
        tokens.append(request.headers["Authorization"].removeprefix("Bearer "))
        return gcs_service.respond(request)

    chosen = {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)} | services.LOOPBACK_ONLY
    with serving(respond) as port, services.environment(gcs_service.variables(port) | chosen):
        upload_to(gcs_url)
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.PKCS1)
    assert {jwt.decode(token, public)["iss"] for token in tokens} == {"jobs@example.com"}
    assert read_tree(gcs_url) == {NAME: b"one part"}


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("s3://bucket", {"AWS_S3_EXPRESS": "true"}),
        ("s3://bucket", {"AWS_CHECKSUM_ALGORITHM": "sha256"}),
        ("az://container", {"AZURE_STORAGE_ACCOUNT_KEY": None}),
        ("az://container", {"AZURE_STORAGE_ENCRYPTION_KEY": "a2V5"}),
    ],
)
def test_what_only_obstore_can_sign_is_left_to_it(url, settings):
    with services.environment(settings):
        assert not storage.traits(url).shares_uploads
