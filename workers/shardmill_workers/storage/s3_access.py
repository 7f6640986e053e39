"""Where an S3 bucket is served, and as whom we ask for it."""

import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from shardmill_workers.errors import StorageError

_TLS_OR_LOOPBACK = r"https://|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)"
_AWS_HOST = re.compile(
    r"(s3(?:-fips)?(?:\.dualstack)?)(?:[.-][a-z]+(?:-[a-z]+)+-\d+)?(?=\.amazonaws)"
)


def from_environment(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on", "y")


def _own_profile(bucket: str) -> str | None:
    for pair in os.environ.get("SHARDMILL_S3_PROFILES", "").split(","):
        pattern, _, profile = map(str.strip, pair.partition("="))
        if pair.strip() and not (pattern and profile):
            raise StorageError("SHARDMILL_S3_PROFILES must be bucket=profile,bucket=profile,...")
        if fnmatchcase(bucket, pattern.removeprefix("s3://").rstrip("/")):
            return profile
    return None


@dataclass(frozen=True)
class S3Access:
    bucket: str
    own_profile: str | None = None
    """It stands alone: the variables are for the other buckets, perhaps on another service."""
    region: str | None = None
    endpoint: str | None = None
    is_virtual_hosted: bool = False
    ca_bundle: str | None = None
    tries_unsigned_first: bool = False
    may_sign: bool = True
    credentials: Callable[[], dict[str, Any]] | None = None
    """None where obstore finds them in the variables."""

    @classmethod
    def from_variables(cls, bucket: str) -> "S3Access":
        ca_bundle = from_environment("AWS_CA_BUNDLE")
        if profile := _own_profile(bucket):
            return cls(bucket, profile, ca_bundle=ca_bundle)
        endpoint = from_environment("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        is_virtual_hosted = is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
        if endpoint and is_virtual_hosted:  # obstore's own way is to put the bucket there
            endpoint = endpoint.replace(f"://{bucket}.", "://")
        skips = is_on("AWS_SKIP_SIGNATURE")
        return cls(
            bucket,
            region=from_environment("AWS_REGION", "AWS_DEFAULT_REGION"),
            endpoint=endpoint,
            is_virtual_hosted=is_virtual_hosted,
            ca_bundle=ca_bundle,
            tries_unsigned_first=skips,
            may_sign=not skips or bool(from_environment("AWS_ACCESS_KEY_ID", "AWS_PROFILE")),
        )

    def needs_profile(self) -> bool:
        """Otherwise botocore has nothing to add, and it is slow to import."""
        config_file = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
        lacks_keys = self.may_sign and not from_environment("AWS_ACCESS_KEY_ID")
        return bool(self.own_profile) or lacks_keys or os.path.isfile(config_file)

    def service_address(self) -> str:
        region = self.region or "us-east-1"
        suffix = ".cn" if region.startswith("cn-") else ""
        return (self.endpoint or f"https://s3.{region}.amazonaws.com{suffix}").rstrip("/")

    def bucket_address(self) -> str:
        if self.is_virtual_hosted:
            return self.service_address().replace("://", f"://{self.bucket}.", 1)
        return f"{self.service_address()}/{self.bucket}"

    def settings(self, *, signed: bool) -> dict[str, Any]:
        """The arguments of obstore's client. May block, to find credentials."""
        config: dict[str, Any] = {
            "region": self.region or "us-east-1",
            "virtual_hosted_style_request": self.is_virtual_hosted,
            "skip_signature": not (signed and self.may_sign),
        }
        if self.endpoint or not is_on("AWS_S3_EXPRESS"):  # whose address obstore works out
            address = self.bucket_address() if self.is_virtual_hosted else self.service_address()
            config["aws_endpoint_url_s3"] = address  # it outranks every other endpoint
        # A body's SHA-256 costs both ends more than moving it does.
        keeps_bytes_intact = re.match(_TLS_OR_LOOPBACK, self.service_address())
        if keeps_bytes_intact and not from_environment("AWS_UNSIGNED_PAYLOAD"):
            config["unsigned_payload"] = True
        if self.credentials is None or config["skip_signature"]:
            return {"config": config}
        self.credentials()  # so that a lack of them is reported in plain words
        return {"config": config, "credential_provider": self.credentials}

    def in_its_region(self, region: str | None, timeout: float) -> "S3Access | None":
        """None if the service names no other region. `region` is what an error has told."""
        region = region or self._ask_region(timeout)
        if region == (self.region or "us-east-1") or not re.fullmatch(r"[\w-]{1,64}", region):
            return None
        endpoint = self.endpoint and _AWS_HOST.sub(rf"\1.{region}", self.endpoint)
        return replace(self, region=region, endpoint=endpoint)

    def _ask_region(self, timeout: float) -> str:
        """S3 tells anyone, even as it refuses; but obstore shows no headers."""
        import httpx

        with suppress(httpx.HTTPError, httpx.InvalidURL, OSError):
            answer = httpx.head(
                self.bucket_address(),
                timeout=timeout,
                proxy=from_environment("AWS_PROXY_URL"),
                verify=ssl.create_default_context(cafile=self.ca_bundle),
            )
            return str(answer.headers.get("x-amz-bucket-region", ""))
        return ""
