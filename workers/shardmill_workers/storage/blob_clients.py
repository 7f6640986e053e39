"""Builds obstore's clients from the environment."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from shardmill_workers.errors import StorageError

Client = S3Store | AzureStore | GCSStore

_PREFIXES = {"s3": "AWS", "az": "AZURE", "gs": "GOOGLE"}
# obstore reads these itself only when it is given no client options at all.
_CLIENT_OPTIONS = ("allow_invalid_certificates", "proxy_url", "proxy_excludes", "user_agent")
_ENDPOINT_NAME = re.compile(r"(ENDPOINT_URL(_S3)?|^(AWS|AZURE_STORAGE)_ENDPOINT|^GOOGLE_BASE_URL)$")
_KEY_NAME = re.compile(r"^AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION)$")
_TLS_OR_LOOPBACK = r"https://|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)"
_CONNECTION_STRING_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def timeout_seconds() -> float:
    """How long a request may go without an answer."""
    text = os.environ.get("SHARDMILL_STORAGE_TIMEOUT") or "30"
    try:
        if 0 < (seconds := float(text)) <= 86_400:
            return seconds
    except ValueError:
        pass
    raise StorageError(f"SHARDMILL_STORAGE_TIMEOUT must be seconds, above 0 up to 86400: {text!r}")


def store_settings(scheme: str) -> dict[str, Any]:
    """The arguments for what obstore does not find by itself. May block, to find credentials."""
    for name, value in os.environ.items():
        if value and name.startswith(f"{_PREFIXES[scheme]}_"):
            _require_sendable(name, value)
    if scheme != "s3":
        return {"config": _azure_config()} if scheme == "az" else {}
    settings = _s3_settings()
    config = settings.setdefault("config", {})
    if endpoint := config.get("endpoint") or s3_endpoint_variable():
        _require_sendable("the AWS profile's ENDPOINT_URL", endpoint)
    if not _any_set("AWS_UNSIGNED_PAYLOAD") and _keeps_bytes_intact(endpoint):
        config["unsigned_payload"] = True
    return settings


def s3_endpoint_variable() -> str | None:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), None)


def _keeps_bytes_intact(endpoint: str | None) -> bool:
    """Whether a body needs no SHA-256, which costs both ends more than moving it does."""
    return endpoint is None or re.match(_TLS_OR_LOOPBACK, endpoint) is not None


def _require_sendable(name: str, value: str) -> None:
    """obstore panics on what it cannot put in a request. The value is never echoed."""
    if _ENDPOINT_NAME.search(name) and not re.fullmatch(r"https?://[!-~]+", value):
        raise StorageError(f"{name} must be a URL that starts with https:// or http://")
    if _KEY_NAME.search(name) and not re.fullmatch(r"[!-~]+", value):
        raise StorageError(f"{name} holds a space, a line break or an odd character; set it again")


def new_client(
    scheme: str, bucket: str, settings: dict[str, Any], timeout: float, least_pause: float
) -> Client:
    options: dict[str, Any] = {
        "allow_http": True,  # matters only where the user has named an http:// endpoint
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(days=1),  # it includes the body, whatever its size
    }
    for name in _CLIENT_OPTIONS:
        if value := os.environ.get(f"{_PREFIXES[scheme]}_{name.upper()}"):
            options[name] = value
    if scheme == "s3" and (bundle := os.environ.get("AWS_CA_BUNDLE")):
        options["root_certificate"] = Path(bundle).read_bytes()
    backoff = {"init_backoff": timedelta(seconds=least_pause), "max_backoff": timedelta(seconds=4)}
    retries = {
        "max_retries": 6,
        "retry_timeout": timedelta(seconds=min(3 * timeout, 240)),  # a signature lasts 5 minutes
        "backoff": {**backoff, "base": 3},
    }
    kind: Any = {"s3": S3Store, "az": AzureStore, "gs": GCSStore}[scheme]
    client: Client = kind(bucket, client_options=options, retry_config=retries, **settings)
    return client


def _any_set(*names: str) -> bool:
    return any(os.environ.get(name) for name in names)


def _s3_settings() -> dict[str, Any]:
    if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on"):
        return {}
    config_file = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    if _any_set("AWS_ACCESS_KEY_ID") and not os.path.isfile(config_file):
        return {}  # botocore has nothing to add, and is slow to import
    from shardmill_workers.storage.aws import profile_settings

    return profile_settings()


def _azure_config() -> dict[str, str]:
    """Read the variables of the `az` command, which obstore does not know."""
    if _any_set("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"):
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
