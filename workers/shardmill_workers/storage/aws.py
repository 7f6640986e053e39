"""What obstore cannot do on S3: profiles, copies in parts, and finding unfinished uploads.

botocore is slow to import, so only those who need it import this module. Every call blocks.
"""

import base64
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.storage.blob_errors import DeniedError, redacted
from shardmill_workers.storage.s3_access import S3Access, is_on

_ASK_AGAIN = timedelta(minutes=1)
_FILE_METHODS = ("shared-credentials-file", "config-file")


@contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        # It is also the answer to completing an upload again, after the first answer was lost.
        kind = PassingStorageError if code == "NoSuchUpload" else StorageError
        raise kind(f"{failure}: the service answers {code}") from None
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

    def __init__(self, profile: str | None) -> None:
        self._profile = profile
        self._found: Any = None

    def __call__(self) -> dict[str, Any]:
        with explained("cannot get AWS credentials"):
            # botocore renews tokens itself, but does not notice a file that a tool has rewritten.
            if self._found is None or self._found.method in _FILE_METHODS:
                session = botocore.session.Session(profile=self._profile)
                self._found = session.get_credentials() or self._found
            if self._found is None:
                raise DeniedError(
                    f"found no AWS credentials in the profile {self._profile}"
                    if self._profile
                    else "found no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY"
                )
            frozen = self._found.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }


def with_profile(access: S3Access) -> S3Access:
    """Fill in what the variables leave open."""
    with explained("cannot read the AWS profile"):
        session = botocore.session.Session(profile=access.own_profile)
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
    of_s3 = {**_section(profile, "s3"), **_section(services, "s3")}
    return replace(
        access,
        region=access.region or profile.get("region"),
        endpoint=access.endpoint or of_s3.get("endpoint_url") or profile.get("endpoint_url"),
        is_virtual_hosted=access.is_virtual_hosted or of_s3.get("addressing_style") == "virtual",
        ca_bundle=(access.own_profile and profile.get("ca_bundle"))
        or access.ca_bundle
        or profile.get("ca_bundle"),
        credentials=_Credentials(access.own_profile),
    )


def _section(settings: dict[str, Any], name: str) -> dict[str, str]:
    """Lines that are not indented leave it an empty string."""
    return found if isinstance(found := settings.get(name), dict) else {}


class Bucket:
    def __init__(self, access: S3Access, timeout: float) -> None:
        self.access, self._name, self._timeout = access, access.bucket, timeout
        self._lock = threading.Lock()
        self._client: Any = None

    def _call(self, operation: str, **arguments: Any) -> Any:
        with self._lock:
            self._client = self._client or self._new_client()
        if os.environ.get("AWS_REQUEST_PAYER") == "requester" or is_on("AWS_REQUEST_PAYER"):
            arguments["RequestPayer"] = "requester"
        return getattr(self._client, operation)(Bucket=self._name, **arguments)

    def _new_client(self) -> Any:
        access, proxy = self.access, os.environ.get("AWS_PROXY_URL")
        config = Config(
            connect_timeout=5,
            read_timeout=self._timeout,
            retries={"mode": "standard", "max_attempts": 4},
            max_pool_connections=32,
            s3={"addressing_style": "virtual" if access.is_virtual_hosted else "path"},
            ignore_configured_endpoint_urls=True,
            signature_version=None if access.may_sign else botocore.UNSIGNED,
            proxies=dict.fromkeys(["http", "https"], proxy) if proxy else None,
        )
        return botocore.session.Session(profile=access.own_profile).create_client(
            "s3",
            access.region or "us-east-1",
            endpoint_url=access.endpoint,
            verify=False if is_on("AWS_ALLOW_INVALID_CERTIFICATES") else access.ca_bundle,
            config=config,
        )

    def _write(self, operation: str, key: str, **arguments: Any) -> Any:
        with explained(f"cannot write s3://{self._name}/{key}"):
            return self._call(operation, Key=key, **_customer_key(), **arguments)

    def begin_upload(self, key: str) -> str:
        return str(self._write("create_multipart_upload", key, **_encryption())["UploadId"])

    def copy_part(self, source: str, key: str, upload: str, number: int, span: range) -> str:
        """Return the part's ETag."""
        answer = self._write(
            "upload_part_copy",
            key,
            UploadId=upload,
            PartNumber=number,
            CopySource={"Bucket": self._name, "Key": source},
            CopySourceRange=f"bytes={span.start}-{span.stop - 1}",
            **_customer_key("CopySource"),
        )
        return str(answer["CopyPartResult"]["ETag"])

    def complete_upload(self, key: str, upload: str, tags: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        self._write(
            "complete_multipart_upload", key, UploadId=upload, MultipartUpload={"Parts": parts}
        )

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


def _encryption() -> dict[str, Any]:
    """The settings that obstore applies to what it writes itself."""
    settings = {
        "ServerSideEncryption": os.environ.get("AWS_SERVER_SIDE_ENCRYPTION"),
        "SSEKMSKeyId": os.environ.get("AWS_SSE_KMS_KEY_ID"),
        "BucketKeyEnabled": is_on("AWS_SSE_BUCKET_KEY_ENABLED"),
    }
    return {} if _customer_key() else {name: value for name, value in settings.items() if value}


def _customer_key(prefix: str = "") -> dict[str, Any]:
    if os.environ.get("AWS_SERVER_SIDE_ENCRYPTION") != "sse-c":
        return {}
    key = base64.b64decode(os.environ.get("AWS_SSE_CUSTOMER_KEY_BASE64", ""))
    return {f"{prefix}SSECustomerAlgorithm": "AES256", f"{prefix}SSECustomerKey": key}
