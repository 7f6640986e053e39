"""Locations: local paths, and `s3://`, `az://`, `gs://` or `hf://` URLs."""

import os
import posixpath
import re

from shardmill_workers.errors import UsageError

SCHEMES = ("s3", "az", "gs", "hf")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)/?(.*)", re.DOTALL)
_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?:@[\w./-]+)?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Of a normalized request's model or tokenizer; paths are absolute by then."""
    return _HUB_NAME.fullmatch(name) is not None and not name.lower().endswith(".json")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def split_url(url: str) -> tuple[str, str, str]:
    """Return the scheme, the bucket and the key."""
    match = _URL.fullmatch(url)
    if match is None:
        raise ValueError(f"not a URL: {url!r}")
    return match[1].lower(), match[2], match[3]


def normalize(location: str, field: str | None = None) -> str:
    """Return the form that the rest of the code takes: absolute, without a final slash."""
    if not location or "\0" in location:
        raise UsageError(f"{field or 'a location'} must be a path or a URL: {location!r}", field)
    if not is_url(location):
        path = os.path.expanduser(location)
        try:
            # After a link, ".." is the parent of its target, which only the file system knows.
            return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
        except FileNotFoundError:
            raise UsageError(
                f"the working folder was removed, so {location!r} needs a full path", field
            ) from None
    scheme, bucket, key = split_url(location)
    if scheme not in SCHEMES:
        raise UsageError(
            f"{scheme}:// is not supported; use a path, s3://, az://, gs:// or hf://", field
        )
    if not re.fullmatch(r"[A-Za-z0-9$][A-Za-z0-9._-]*", bucket):
        # Not echoed: people put credentials there.
        raise UsageError(
            f"{scheme}:// must be followed by a bucket's name alone; "
            "credentials and endpoints come from the environment",
            field,
        )
    if re.search(r"\?(.*&)?[\w-]+=", key, re.DOTALL):  # not echoed either: it may be a signature
        raise UsageError(
            f"{scheme}://{bucket}: a URL cannot have a query (?name=value); "
            "credentials come from the environment",
            field,
        )
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key):
        raise UsageError(f"{location!r}: a URL must be text without control characters", field)
    parts = [part for part in key.split("/") if part]
    if "." in parts or ".." in parts:
        raise UsageError(f"{location!r}: a URL cannot have '.' or '..' in its path", field)
    return "/".join([f"{scheme}://{bucket}", *parts])


def read_only(location: str, field: str | None = None) -> UsageError:
    return UsageError(
        f"cannot write {location}: hf:// is read-only; write elsewhere, then use `hf upload`", field
    )


def require_writable(location: str, field: str | None = None) -> None:
    """Does no I/O."""
    if location.startswith("hf://"):
        raise read_only(location, field)


def resolve(location: str) -> str:
    """Follow links, so that two names of one place compare equal."""
    return location if is_url(location) else os.path.realpath(location)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def name(location: str) -> str:
    return posixpath.basename(location)


def parent(location: str) -> str:
    """The folder that holds a location. A bucket, like `/`, is its own parent."""
    if is_url(location) and not split_url(location)[2]:
        return location
    return posixpath.dirname(location)


def relative(location: str, folder: str) -> str:
    return location[len(folder.rstrip("/")) + 1 :]


def is_within(location: str, folder: str) -> bool:
    """Whether a location is the folder or lies below it. Resolve both first."""
    return location == folder or location.startswith(folder.rstrip("/") + "/")


def overlap(first: str, second: str) -> bool:
    first, second = resolve(first), resolve(second)
    return is_within(first, second) or is_within(second, first)


def is_safe_relative(path: str) -> bool:
    """Whether a name taken from a file stays below the folder that it is joined to."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))
