"""What obstore cannot do on S3: profiles, copies in parts, and finding unfinished uploads.

botocore is slow to import, so only those who need it import this module. Every call blocks.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError

from shardmill_workers.errors import StorageError
from shardmill_workers.storage.blob_clients import s3_endpoint_variable
from shardmill_workers.storage.blob_errors import redacted

_ASK_AGAIN = timedelta(minutes=1)
_FILE_METHODS = ("shared-credentials-file", "config-file")


@contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        raise StorageError(f"{failure}: the service answers {code}") from None
    except CredentialRetrievalError as error:  # its text is whatever a helper has printed
        raise StorageError(
            f"{failure} from the {error.kwargs['provider']} provider; "
            "`aws sts get-caller-identity` will show why"
        ) from None
    except (BotoCoreError, RuntimeError) as error:
        raise StorageError(f"{failure}: {redacted(str(error))}") from None


class _Credentials:
    """Gives obstore what botocore finds, and renews it."""

    refresh_threshold = timedelta(0)

    def __init__(self) -> None:
        self._found: Any = None

    def __call__(self) -> dict[str, Any]:
        with explained("cannot get AWS credentials"):
            # botocore renews tokens itself, but does not notice a file that a tool has rewritten.
            if self._found is None or self._found.method in _FILE_METHODS:
                self._found = botocore.session.get_session().get_credentials() or self._found
            if self._found is None:
                raise StorageError(
                    "found no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket"
                )
            frozen = self._found.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }


def _from_environment(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _region_and_endpoint(session: Any) -> dict[str, str]:
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    config = {
        "region": _from_environment("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
        "endpoint": s3_endpoint_variable()
        or services.get("s3", {}).get("endpoint_url")
        or profile.get("endpoint_url"),
    }
    return {name: value for name, value in config.items() if value}


def profile_settings() -> dict[str, Any]:
    with explained("cannot read the AWS profile"):
        config = _region_and_endpoint(botocore.session.get_session())
    credentials = _Credentials()
    credentials()  # so that a lack of them is reported in plain words
    return {"config": config, "credential_provider": credentials}


class Bucket:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._lock = threading.Lock()
        self._client: Any = None

    def _call(self, operation: str, **arguments: Any) -> Any:
        with self._lock:
            if self._client is None:
                session = botocore.session.get_session()
                found = _region_and_endpoint(session)
                config = Config(
                    connect_timeout=5,
                    read_timeout=self._timeout,
                    retries={"mode": "standard", "max_attempts": 4},
                )
                self._client = session.create_client(
                    "s3", found.get("region"), endpoint_url=found.get("endpoint"), config=config
                )
        return getattr(self._client, operation)(Bucket=self._name, **arguments)

    def copy_in_parts(self, source: str, target: str, size: int, part_bytes: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        def copy_part(start: int) -> dict[str, Any]:
            number = start // part_bytes + 1
            answer = self._call(
                "upload_part_copy",
                Key=target,
                UploadId=upload,
                PartNumber=number,
                CopySource={"Bucket": self._name, "Key": source},
                CopySourceRange=f"bytes={start}-{min(start + part_bytes, size) - 1}",
            )
            return {"PartNumber": number, "ETag": answer["CopyPartResult"]["ETag"]}

        with explained(f"cannot write s3://{self._name}/{target}"):
            upload = self._call("create_multipart_upload", Key=target, **_encryption())["UploadId"]
            try:
                with ThreadPoolExecutor(8) as pool:
                    parts = {"Parts": list(pool.map(copy_part, range(0, size, part_bytes)))}
                self._call(
                    "complete_multipart_upload", Key=target, UploadId=upload, MultipartUpload=parts
                )
            except BaseException:
                with suppress(BotoCoreError, ClientError):
                    self._call("abort_multipart_upload", Key=target, UploadId=upload)
                raise

    def unfinished_uploads(self, prefix: str) -> set[tuple[str, str]]:
        """The key and id of each."""
        with explained(f"cannot list the unfinished uploads in s3://{self._name}/{prefix}"):
            uploads, server = self._list_uploads(prefix)
            if prefix and "minio" in server.lower():  # it takes a prefix for a whole key
                uploads, _ = self._list_uploads("")
        return {(key, upload) for key, upload in uploads if key.startswith(prefix)}

    def _list_uploads(self, prefix: str) -> tuple[set[tuple[str, str]], str]:
        uploads: set[tuple[str, str]] = set()
        position: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", Prefix=prefix, **position)
            listed = {(upload["Key"], upload["UploadId"]) for upload in page.get("Uploads", [])}
            if not page.get("IsTruncated") or listed <= uploads:
                return uploads | listed, page["ResponseMetadata"]["HTTPHeaders"].get("server", "")
            uploads |= listed
            position = {
                "KeyMarker": page.get("NextKeyMarker", ""),
                "UploadIdMarker": page.get("NextUploadIdMarker", ""),
            }

    def abort_upload(self, key: str, upload: str) -> None:
        with explained(f"cannot abort the upload of s3://{self._name}/{key}"):
            try:
                self._call("abort_multipart_upload", Key=key, UploadId=upload)
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") != "NoSuchUpload":
                    raise


def _encryption() -> dict[str, str]:
    """The settings that obstore applies to what it writes itself."""
    variables = {
        "ServerSideEncryption": "AWS_SERVER_SIDE_ENCRYPTION",
        "SSEKMSKeyId": "AWS_SSE_KMS_KEY_ID",
    }
    return {field: os.environ[name] for field, name in variables.items() if os.environ.get(name)}
