"""Turns obstore's errors into messages with a remedy, and without credentials or endpoints."""

import os
import re

from obstore import exceptions

from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.storage.base import UploadLostError, changed
from shardmill_workers.storage.network import MissingObjectError, UnreachableError

BLOB_ERRORS = (exceptions.BaseError, OSError, ValueError, NotImplementedError)

_SETTINGS = {
    "s3": "AWS_ENDPOINT_URL and AWS_REGION",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ENDPOINT",
    "gs": "the network and GOOGLE_BASE_URL",
}
_CREDENTIALS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "az": "AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or the machine's identity",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the machine's service account",
}
_WRONG_REGION = "the bucket is in another region; set AWS_REGION to the bucket's"
_GZIP_ENCODED = (
    "it is stored with Content-Encoding: gzip, so GCS serves neither its length nor parts of it; "
    "upload it again without -z, or keep it as a gzip file by "
    "`gcloud storage objects update --clear-content-encoding`"
)
# A batch is answered with success, and holds each object's own status (Azure) or code (S3).
_OF_BATCH = r"(?s)(?:Bulk delete|DeleteObjects) request failed.*\(code: (\w{1,64})\)"
_FULL = "the store is full or its quota is used up; free some space or choose another destination"
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist; check its name, or create it",
    "ContainerNotFound": "the container does not exist; check its name, or create it",
    "InvalidBucketName": "that is not a valid name for a bucket",
    "InvalidResourceName": "that is not a valid name for a container or blob",
    "RequestTimeTooSkewed": "this machine's clock is wrong; set it",
    "InvalidObjectState": "the object is archived; restore it first",
    "BlobArchived": "the blob is archived; rehydrate it first",
    "QuotaExceeded": _FULL,
    "XMinioStorageFull": _FULL,
    "XMinioAdminBucketQuotaExceeded": _FULL,
}
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_DENIAL_CODES = {"AccessDenied", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_PASSING_CODES = {
    "RequestTimeout",
    "IncompleteBody",
    "InternalError",
    "SlowDown",
    "ServiceUnavailable",
    "ConditionalRequestConflict",  # another write of that object is under way
    "OperationAborted",
}
# The answers to completing an upload a second time, after the first answer was lost.
_PASSING_CODES |= {"NoSuchUpload", "InvalidBlockList"}
_LOST_UPLOAD_CODES = {"NoSuchUpload", "InvalidPart", "InvalidBlockList"}
_SECRET_NAME = re.compile(r"^(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|STRING|ENDPOINT|URL)")


class DeniedError(StorageError):
    pass


class WrongRegionError(StorageError):
    """Or so it seems. `region` is the right one, if the answer names it."""

    region: str | None = None


class ConflictError(StorageError):
    """The store says that a request's condition does not hold."""


class CopyTooLargeError(StorageError):
    pass


class CopyPendingError(StorageError):
    """Azure is still copying to this blob."""


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET_NAME.match(name):
            text = text.replace(value, f"${name}")
    return re.sub(r"[a-z]+://\S+", "<address>", text)[:300]


def _found(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""


def explain_answer(status: int, body: str, action: str, location: str) -> StorageError:
    """For a request that did not go through obstore."""
    if (code := _found(r"<Code>(\w{1,64})</Code>", body)) in _LOST_UPLOAD_CODES:
        return UploadLostError(
            f"cannot {action} {location}: the store has lost its upload ({code}); "
            "check the bucket's lifecycle rules"
        )
    kind = FileNotFoundError if status == 404 else OSError
    return explain(kind(f"status code: {status} {body}"), action, location)


def explain(error: Exception, action: str, location: str) -> StorageError:
    """Of the store's answer only its status and code are kept: the rest may echo credentials."""
    text, _, detail = str(error).partition("\n\nDebug source:")
    scheme, failure = location[:2], f"cannot {action} {location}"
    if isinstance(error, exceptions.InvalidPathError):
        key = _found(r'(?s)Path "(.*?)"(?::| contained)', text)
        return StorageError(
            f"{failure}: the key {key!r} has '//', '.', '..' or a control character; rename it"
        )
    own = _found(_OF_BATCH, text)
    status = int(own if own.isdecimal() else _found(r"status code: (\d{3})", text) or 0)
    code = _found(r"<Code>(\w{1,64})</Code>", text) or ("" if own.isdecimal() else own)
    answer = " ".join(filter(None, [str(status or ""), code]))
    refusal = f"{failure}: the store refuses ({answer}); check {_SETTINGS[scheme]}"
    if code in _CAUSES:
        return StorageError(f"{failure}: {_CAUSES[code]}")
    if isinstance(error, exceptions.PreconditionError) or status in (412, 416):
        return ConflictError(str(changed(location)))
    if code == "BlobAlreadyExists":
        return ConflictError(refusal)
    if status in (401, 403) or code in _DENIAL_CODES:
        return DeniedError(
            f"{failure}: access denied ({answer}); check the credentials "
            f"({_CREDENTIALS[scheme]}) and what they may do in this bucket"
        )
    if code in _PASSING_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return PassingStorageError(f"{failure}: the store answers {answer}; try again later")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(f"{failure}: it does not exist, or was removed while the job ran")
    if code in _REGION_CODES or status == 301 or "redirect without LOCATION" in text:
        moved = WrongRegionError(f"{failure}: {_WRONG_REGION}")
        moved.region = _found(r"<Region>([\w-]+)</Region>", text)
        return moved
    if (status, code) == (400, ""):  # the answer to a HEAD has no body to say more
        return WrongRegionError(refusal)
    if status == 413:
        return CopyTooLargeError(refusal)
    if code == "PendingCopyOperation":
        return CopyPendingError(f"{failure}: the store did not finish an earlier copy to it")
    if answer:
        return StorageError(refusal)
    if scheme == "gs" and re.search("Content-Length Header missing|non-partial response", text):
        return StorageError(f"{failure}: {_GZIP_ENCODED}")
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
