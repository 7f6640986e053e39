"""AWS profiles and their credentials, which obstore cannot read.

botocore is slow to import, so only those who need it import this module. Every call blocks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError

from shardmill_workers.errors import StorageError
from shardmill_workers.storage.blob_errors import DeniedError, redacted
from shardmill_workers.storage.s3_access import S3Access

_ASK_AGAIN = timedelta(minutes=1)
_FILE_METHODS = ("shared-credentials-file", "config-file")


@contextmanager
def _explained(failure: str) -> Iterator[None]:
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

    def __init__(self, profile: str | None) -> None:
        self._profile = profile
        self._found: Any = None

    def __call__(self) -> dict[str, Any]:
        with _explained("cannot get AWS credentials"):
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
    with _explained("cannot read the AWS profile"):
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
