"""The usual ways to give credentials work, and no error shows them."""

import asyncio
import base64
import json
import sys
import traceback
from datetime import timedelta

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.storage import aws, locations
from tests.support import services
from tests.support.files import read_tree, write_tree
from tests.support.services import ACCESS_KEY, SECRET_KEY

NO_KEYS = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])


def keys(secret):
    return f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {secret}\n"


@pytest.fixture
def profile(tmp_path, s3_service, minio_url):
    """The file of a profile that alone names the endpoint; a test adds the credentials."""
    config = tmp_path / "config"
    config.write_text(f"[profile team]\nregion = us-east-1\nendpoint_url = {s3_service.endpoint}\n")
    chosen = {"AWS_PROFILE": "team", "AWS_CONFIG_FILE": str(config), "AWS_ENDPOINT_URL": None}
    with services.environment(NO_KEYS | chosen):
        yield config


def works(url):
    write_tree(url, {"file": b"data"})
    return read_tree(url) == {"file": b"data"}


def failure(url):
    """All that a log could show of the error."""
    with pytest.raises(StorageError) as raised:
        asyncio.run(storage.write_file(f"{url}/file", b"data"))
    return "".join(traceback.format_exception(raised.value))


def test_a_profile_is_used_and_read_again_when_its_keys_are_renewed(
    profile, minio_url, monkeypatch
):
    monkeypatch.setattr(aws, "_ASK_AGAIN", timedelta(0))
    settings = profile.read_text()
    profile.write_text(settings + keys("an-expired-secret"))
    assert "access denied" in failure(minio_url)
    profile.write_text(settings + keys(SECRET_KEY))
    assert works(minio_url)


def test_tokens_that_expire_are_fetched_anew(profile, minio_url, tmp_path, monkeypatch):
    monkeypatch.setattr(aws, "_ASK_AGAIN", timedelta(0))
    token = tmp_path / "token.json"

    def issue(secret, expiry):
        fields = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": secret, "Expiration": expiry}
        token.write_text(json.dumps({"Version": 1, **fields}))

    profile.write_text(f"{profile.read_text()}credential_process = cat {token}\n")
    issue("an-expiring-secret", (aws.datetime.now(aws.UTC) + timedelta(minutes=5)).isoformat())
    assert "access denied" in failure(minio_url)
    issue(SECRET_KEY, "2999-01-01T00:00:00Z")
    assert works(minio_url)


def test_missing_credentials_are_named(profile, minio_url):
    assert "found no AWS credentials; set AWS_PROFILE" in failure(minio_url)
    with services.environment({"AWS_PROFILE": "absent"}):
        assert "(absent) could not be found" in failure(minio_url)


def test_a_credential_helper_that_fails_is_not_echoed(profile, minio_url):
    helper = f"{sys.executable} -c \"exit('hunter' + '2')\""
    profile.write_text(f"{profile.read_text()}credential_process = {helper}\n")
    shown = failure(minio_url)
    assert "cannot get AWS credentials" in shown
    assert "hunter2" not in shown


def test_an_azure_connection_string_works(azure_service, azure_url):
    fields = {
        "AccountName": services.AZURE_ACCOUNT,
        "AccountKey": services.AZURE_KEY,
        "BlobEndpoint": azure_service.variables()["AZURE_STORAGE_ENDPOINT"],
    }
    others = dict.fromkeys(
        f"AZURE_STORAGE_{n}" for n in ("ACCOUNT_NAME", "ACCOUNT_KEY", "ENDPOINT")
    )
    text = ";".join(f"{name}={value}" for name, value in fields.items())
    with services.environment({**others, "AZURE_STORAGE_CONNECTION_STRING": text}):
        assert works(azure_url)


@pytest.mark.parametrize(
    ("store", "variables"),
    [
        ("minio", {"AWS_ACCESS_KEY_ID": "hunter2id"}),
        ("minio", {"AWS_SECRET_ACCESS_KEY": "hunter2"}),
        ("minio", {"AWS_SESSION_TOKEN": "hunter2"}),
        ("minio", {"AWS_SESSION_TOKEN": "hunter2\nhunter2"}),
        ("minio", {"AWS_ENDPOINT_URL": "http://user:hunter2@127.0.0.1:1"}),
        ("minio", {"AWS_ENDPOINT_URL": "user:hunter2@127.0.0.1:1"}),
        ("azure", {"AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"hunter2").decode()}),
        ("azure", {"AZURE_STORAGE_ACCOUNT_KEY": "hunter2!"}),
        ("azure", {"AZURE_STORAGE_ACCOUNT_KEY": None, "AZURE_STORAGE_SAS_TOKEN": "sig=hunter2"}),
    ],
)
def test_no_error_shows_a_credential(request, capfd, store, variables):
    url = request.getfixturevalue(f"{store}_url")
    with services.environment({**variables, "SHARDMILL_STORAGE_TIMEOUT": "0.5"}):
        shown = failure(url) + "".join(capfd.readouterr())
    assert url in shown
    assert not [value for value in ("hunter2", *variables.values()) if value and value in shown]


def test_credentials_in_a_url_are_refused_unseen():
    with pytest.raises(ShardmillError, match="come from the environment") as raised:
        locations.normalize("s3://key:hunter2@bucket/run")
    assert "hunter2" not in str(raised.value)
