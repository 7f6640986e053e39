"""Google's credentials that obstore cannot use, such as Workload Identity Federation."""

import json
import os
import re
import warnings
from collections.abc import Callable
from datetime import UTC
from functools import partial
from typing import Any

from shardmill_workers.errors import StorageError

_KINDS_OF_OBSTORE = ("service_account", "authorized_user")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_OUTRANKING = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
    "SERVICE_ACCOUNT",
)


def google_settings(timeout: float) -> dict[str, Any]:
    """The arguments of obstore's client. May block, to fetch a token."""
    default = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = os.environ.get(_VARIABLE) or default
    if any(map(os.environ.get, _OUTRANKING)) or (path == default and not os.path.exists(path)):
        return {}
    try:
        with open(path, "rb") as file:
            info = json.load(file)
        kind = info["type"]
    except OSError as error:
        raise StorageError(f"cannot read the file in {_VARIABLE}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise StorageError(f"the file in {_VARIABLE} is not JSON with a `type`") from None
    if kind in _KINDS_OF_OBSTORE:
        return {}
    provider = _provider(info, timeout)
    provider()  # so that a refusal is reported in plain words
    return {"credential_provider": provider}


def _provider(info: dict[str, Any], timeout: float) -> Callable[[], dict[str, Any]]:
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    load: Any = google.auth.load_credentials_from_dict
    try:
        # The warning is for files from strangers; this one is the operator's own. Given the scopes
        # here, the library would also ask another service for the project.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            credentials = load(info)[0]
        if hasattr(credentials, "with_scopes"):
            credentials = credentials.with_scopes([_SCOPE])
    except (GoogleAuthError, ValueError, LookupError, TypeError, AttributeError):
        raise StorageError(
            f"the file in {_VARIABLE} lacks a field, or its `type` is unknown; make it again"
        ) from None

    def fetch() -> dict[str, Any]:
        try:
            if not credentials.valid:
                credentials.refresh(partial(Request(), timeout=timeout))
        except (GoogleAuthError, ValueError, OSError) as error:  # its text may hold a token
            code = re.match(r"\(?'?Error code (\w{1,40})", str(error))
            raise StorageError(
                f"got no token with the file in {_VARIABLE} "
                f"({code[1] if code else type(error).__name__}); "
                "`gcloud auth application-default print-access-token` will show why"
            ) from None
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}

    return fetch
