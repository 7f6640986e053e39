"""Builds obstore's clients from the environment."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from shardmill_workers.errors import StorageError
from shardmill_workers.storage.google_credentials import google_settings
from shardmill_workers.storage.os_errors import explained
from shardmill_workers.storage.s3_access import S3Access, from_environment, is_on

Client = S3Store | AzureStore | GCSStore

UPLOAD_PAUSE_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
VARIABLE_PREFIXES = {"s3": "AWS", "az": "AZURE", "gs": "GOOGLE"}
# obstore reads these itself only when it is given no client options at all.
_CLIENT_OPTIONS = ("allow_invalid_certificates", "proxy_url", "proxy_excludes", "user_agent")
_ENDPOINT_NAME = re.compile(r"(ENDPOINT_URL(_S3)?|^(AWS|AZURE_STORAGE)_ENDPOINT|^GOOGLE_BASE_URL)$")
_KEY_NAME = re.compile(r"^AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION)$")
_CONNECTION_STRING_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_AZURE_VARIABLES = {
    "account_name": ("AZURE_STORAGE_ACCOUNT_NAME",),
    "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"),
    "sas_key": ("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
    "endpoint": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_AZURE_OF_OBSTORE = (
    "AZURE_STORAGE_USE_EMULATOR",
    "AZURE_STORAGE_ENCRYPTION_KEY",
    "AZURE_STORAGE_TOKEN",
    "AZURE_USE_FABRIC_ENDPOINT",
    "AZURE_CREDENTIAL_TYPE",
)


def needs_obstore(scheme: str) -> bool:
    """Whether the settings ask for a way of signing or writing that `signing` lacks."""
    if scheme == "s3":
        return is_on("AWS_S3_EXPRESS") or bool(from_environment("AWS_CHECKSUM_ALGORITHM"))
    if scheme == "gs":
        return False
    found = azure_secrets()
    is_signed = "account_key" in found or (
        "sas_key" in found and not from_environment("AZURE_CLIENT_ID")  # an identity outranks it
    )
    return not is_signed or "use_emulator" in found or bool(from_environment(*_AZURE_OF_OBSTORE))


def azure_secrets() -> dict[str, str]:
    found = {key: from_environment(*names) for key, names in _AZURE_VARIABLES.items()}
    return {key: value for key, value in found.items() if value} | _azure_config()


def s3_access(bucket: str) -> S3Access:
    _require_sendable_variables("s3")
    access = S3Access.from_variables(bucket)
    if access.needs_profile():
        from shardmill_workers.storage.aws import with_profile

        access = with_profile(access)
    _require_sendable("the AWS profile's ENDPOINT_URL", access.service_address())
    return access


def _require_sendable_variables(scheme: str) -> None:
    for name, value in os.environ.items():
        if value and name.startswith(f"{VARIABLE_PREFIXES[scheme]}_"):
            _require_sendable(name, value)


def _require_sendable(name: str, value: str) -> None:
    """obstore panics on what it cannot put in a request. The value is never echoed."""
    if _ENDPOINT_NAME.search(name) and not re.fullmatch(r"https?://[!-~]+", value):
        raise StorageError(f"{name} must be a URL that starts with https:// or http://")
    if _KEY_NAME.search(name) and not re.fullmatch(r"[!-~]+", value):
        raise StorageError(f"{name} holds a space, a line break or an odd character; set it again")


class Manner(NamedTuple):
    patience: int
    """Multiplies the time-out; with 0, retries end soon."""
    signed: bool
    once: bool


def new_client(
    scheme: str, bucket: str, s3: S3Access | None, timeout: float, manner: Manner
) -> Client:
    """May block, for credentials."""
    patience, signed, once = manner
    _require_sendable_variables(scheme)
    if s3 is not None:
        settings = s3.settings(signed=signed)
    else:
        settings = {"config": _azure_config()} if scheme == "az" else google_settings(timeout)
    timeout *= max(1, patience)
    options: dict[str, Any] = {
        "allow_http": True,  # matters only where the user has named an http:// endpoint
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(days=1),  # it includes the body, whatever its size
    }
    for name in _CLIENT_OPTIONS:
        if value := os.environ.get(f"{VARIABLE_PREFIXES[scheme]}_{name.upper()}"):
            options[name] = value
    if s3 is not None and s3.ca_bundle:
        with explained("read the CA bundle", s3.ca_bundle):
            options["root_certificate"] = Path(s3.ca_bundle).expanduser().read_bytes()
    pause = timedelta(seconds=UPLOAD_PAUSE_SECONDS if patience > 1 else _PAUSE_SECONDS)
    retries = {
        "max_retries": 0 if once else 1000 if patience else 6,
        "retry_timeout": timedelta(seconds=min(2 * timeout, 240)),  # a signature lasts 5 minutes
        "backoff": {"init_backoff": pause, "max_backoff": timedelta(seconds=4), "base": 3},
    }
    kind: Any = {"s3": S3Store, "az": AzureStore, "gs": GCSStore}[scheme]
    client: Client = kind(bucket, client_options=options, retry_config=retries, **settings)
    return client


def _azure_config() -> dict[str, str]:
    """Read the variables of the `az` command, which obstore does not know."""
    if from_environment("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"):
        return {}
    pairs = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    fields = dict(pair.strip().split("=", 1) for pair in pairs if "=" in pair)
    if fields.get("UseDevelopmentStorage") == "true":
        return {"use_emulator": "true"}
    config = {
        "account_name": os.environ.get("AZURE_STORAGE_ACCOUNT", ""),
        "account_key": os.environ.get("AZURE_STORAGE_KEY", ""),
        **{key: fields[name] for name, key in _CONNECTION_STRING_FIELDS.items() if name in fields},
    }
    if not config["account_name"] and "endpoint" in config:
        config["account_name"] = config["endpoint"].partition("//")[2].partition(".")[0]
    if not config["account_name"]:
        raise StorageError(
            "no Azure account is named; set AZURE_STORAGE_ACCOUNT_NAME "
            "or AZURE_STORAGE_CONNECTION_STRING"
        )
    if suffix := fields.get("EndpointSuffix"):
        config.setdefault("endpoint", f"https://{config['account_name']}.blob.{suffix}")
    return {key: value for key, value in config.items() if value}
