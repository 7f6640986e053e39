"""Turns obstore's errors into messages with a remedy, and without credentials or endpoints."""

import os
import re

from obstore import exceptions

from shardmill_workers.errors import PassingStorageError, StorageError

BLOB_ERRORS = (exceptions.BaseError, OSError, ValueError, NotImplementedError)

_SETTINGS = {
    "s3": "AWS_ENDPOINT_URL and AWS_REGION",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ENDPOINT",
    "gs": "the network",
}
_CREDENTIALS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "az": "AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or the machine's identity",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the machine's service account",
}
_WRONG_REGION = "the bucket is in another region; set AWS_REGION to the bucket's"
_FULL = "the store is full or its quota is used up; free some space or choose another destination"
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist; check its name, or create it",
    "ContainerNotFound": "the container does not exist; check its name, or create it",
    "InvalidBucketName": "that is not a valid name for a bucket",
    "InvalidResourceName": "that is not a valid name for a container or blob",
    "AuthorizationHeaderMalformed": _WRONG_REGION,
    "IllegalLocationConstraintException": _WRONG_REGION,
    "RequestTimeTooSkewed": "this machine's clock is wrong; set it",
    "InvalidObjectState": "the object is archived; restore it first",
    "BlobArchived": "the blob is archived; rehydrate it first",
    "QuotaExceeded": _FULL,
    "XMinioStorageFull": _FULL,
    "XMinioAdminBucketQuotaExceeded": _FULL,
}
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "InternalError", "SlowDown"}
# The answers to completing an upload a second time, after the first answer was lost.
_PASSING_CODES |= {"NoSuchUpload", "InvalidBlockList"}
_SECRET_NAME = re.compile(r"^(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|STRING|ENDPOINT|URL)")


class MissingObjectError(StorageError):
    pass


class UnreachableError(PassingStorageError):
    """No connection could be made."""


def changed(location: str) -> StorageError:
    return StorageError(
        f"{location} changed while the job ran; run it again once nothing writes there"
    )


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET_NAME.match(name):
            text = text.replace(value, f"${name}")
    return re.sub(r"[a-z]+://\S+", "<address>", text)[:300]


def _found(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def explain(error: Exception, action: str, location: str) -> StorageError:
    """Of the store's answer only its status and code are kept: the rest may echo credentials."""
    text, _, detail = str(error).partition("\n\nDebug source:")
    status = int(_found(r"status code: (\d{3})", text) or 0)
    code = _found(r"<Code>(\w{1,64})</Code>", text)
    answer = " ".join(filter(None, [str(status or ""), code]))
    scheme, failure = location[:2], f"cannot {action} {location}"
    if code in _CAUSES:
        return StorageError(f"{failure}: {_CAUSES[code]}")
    if isinstance(error, exceptions.PreconditionError) or status in (412, 416):
        return changed(location)
    if status in (401, 403) or code in _BAD_CREDENTIALS:
        return StorageError(
            f"{failure}: access denied ({answer}); check the credentials "
            f"({_CREDENTIALS[scheme]}) and what they may do in this bucket"
        )
    if code in _PASSING_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return PassingStorageError(f"{failure}: the store answers {answer}; try again later")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(f"{failure}: it does not exist, or was removed while the job ran")
    if "redirect without LOCATION" in text:
        return StorageError(f"{failure}: {_WRONG_REGION}")
    if status:
        return StorageError(f"{failure}: the store refuses ({answer}); check {_SETTINGS[scheme]}")
    if "Could not parse path" in text or isinstance(error, UnicodeError):
        return StorageError(f"cannot {action} {location!r}: a key cannot hold such characters")
    if isinstance(error, exceptions.InvalidPathError):
        return StorageError(
            f"{failure}: a key in it has '//', '.', '..' or a control character; rename that key"
        )
    if "credential" in text.lower() or "token request" in text.lower():
        return StorageError(f"{failure}: found no usable credentials; check {_CREDENTIALS[scheme]}")
    if "certificate" in detail.lower():
        return StorageError(
            f"{failure}: the store's TLS certificate is not trusted; name its CA in SSL_CERT_FILE"
        )
    if re.search(r"kind: Connect,", detail):
        return UnreachableError(f"{failure}: cannot reach the store; check {_SETTINGS[scheme]}")
    if re.search(r"kind: Timeout,", detail):
        return PassingStorageError(
            f"{failure}: the store stopped answering; try again, or raise SHARDMILL_STORAGE_TIMEOUT"
        )
    if "HttpError" in detail:
        return PassingStorageError(f"{failure}: the connection keeps breaking; try again later")
    return StorageError(f"{failure}: {redacted(text)}")
