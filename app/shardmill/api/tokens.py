"""Bearer tokens, each read-only or read-write."""

import codecs
import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from shardmill_workers.errors import UsageError
from shardmill_workers.storage.os_errors import explained

Access = Literal["read-only", "read-write"]

_TOKEN = re.compile(r"[!-~]+")
_LARGEST_FILE = 1 << 20


class Tokens:
    def __init__(
        self, read_write: Iterable[str] = (), read_only: Iterable[str] = (), file: str | None = None
    ) -> None:
        grants: list[tuple[str, Access]] = [(token, "read-write") for token in read_write]
        grants += [(token, "read-only") for token in read_only]
        grants += _read_file(file) if file else ()
        if not all(_TOKEN.fullmatch(token) for token, _ in grants):
            raise UsageError("a token must be printable ASCII, without spaces, and not empty")
        if len(set(grants)) != len(dict(grants)):
            raise UsageError("one token is given as both read-only and read-write")
        self.secrets = [token for token, _ in grants]
        self._digests = [(_digest(token), access) for token, access in grants]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def access_of(self, token: str) -> Access | None:
        """Takes the same time whatever the token: it compares digests, and all of them."""
        offered = _digest(token)
        found = [access for known, access in self._digests if hmac.compare_digest(known, offered)]
        return found[0] if found else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_file(path: str) -> list[tuple[str, Access]]:
    with explained("read", path), open(path, "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is over 1 MiB, so it is not a file of tokens")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    grants = list(_parse(path, data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")))
    if not grants:
        raise UsageError(f"{path} holds no token; put one on each line")
    return grants


def _parse(path: str, text: str) -> Iterator[tuple[str, Access]]:
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if not words:
            continue
        token, *access = words
        if not _TOKEN.fullmatch(token) or access not in ([], ["read-only"], ["read-write"]):
            raise UsageError(
                f"{path}, line {number}: write a token of printable ASCII, "
                "then read-only or read-write"
            )
        yield token, "read-only" if access == ["read-only"] else "read-write"
