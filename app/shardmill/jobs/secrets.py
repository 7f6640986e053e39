"""Knows credentials in text, so that no job record and no log line holds one."""

import os
import re
from collections.abc import Iterable

HIDDEN = "[redacted]"

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|CONNECTION_STRING|DATABASE_URL|_(TOKEN|KEY|KEY_ID)$")
_SHORTEST_SECRET = 8  # a shorter one would match ordinary words
_CREDENTIAL = re.compile(
    r"((?:[?&;]|%3F|%26)(?:sig|(?:x-(?:amz|goog)-)?signature|(?:x-amz-security-|access_)?token)"
    r"(?:=|%3D)|(?:AccountKey|SharedAccessSignature)=)[^\s&;'\"]+"
    r"|(://[^\s/:@]*:)[^\s/@]+(?=@)",
    re.IGNORECASE,
)
_known: list[str] = []


def keep_secret(secrets: Iterable[str]) -> None:
    """From now on `redact` hides these, and the credentials in the environment."""
    from_environment = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    every = {*_known, *secrets, *from_environment}
    # The longest first: one may be a part of another.
    _known[:] = sorted((s for s in every if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)


def has_credential(text: str) -> bool:
    """Whether it holds a signed URL, a URL with a password, or a connection string."""
    return _CREDENTIAL.search(text) is not None


def redact(text: str) -> str:
    """For text that no one has vetted, such as a traceback or what a file or a store said."""
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return _CREDENTIAL.sub(lambda found: (found[1] or found[2]) + HIDDEN, text)
