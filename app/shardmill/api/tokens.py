"""Bearer tokens, each read-only or read-write."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Iterator
from typing import Literal

import webencodings  # type: ignore[import-untyped, unused-ignore]

from shardmill_workers.errors import UsageError
from shardmill_workers.storage.os_errors import explained

Access = Literal["read-only", "read-write"]

_TOKEN = re.compile(r"[!-~]+")
_LARGEST_FILE = 1 << 20
# Anyone could guess these: a word for the access, a heading, or a variable that was not filled in.
_SLIP = re.compile(
    r"\W*(read.?(only|write)|r[ow]|read|write|none|null|undefined)\W*"
    r"|\[.*\]|.*:|<.*>|\{.*\}|[\"']?\$([{(]\w+[)}]|(?-i:[A-Z_][A-Z0-9_]*))[\"']?|[-=*_\"']+",
    re.IGNORECASE,
)
_NOT_A_TOKEN = "a word such as read-only, a heading or a variable's name cannot be a token"
_SAYS_READ_ONLY = re.compile(r"read[-_]?only\W*$|^\W*read[-_]?only[:=,;]", re.IGNORECASE)
_READ_ONLY_REMARK = re.compile(r"#\W*read.?only( tokens?)?\W*$", re.IGNORECASE)


class Tokens:
    def __init__(
        self, read_write: Iterable[str] = (), read_only: Iterable[str] = (), file: str | None = None
    ) -> None:
        grants: list[tuple[str, Access]] = [(token, "read-write") for token in read_write]
        grants += [(token, "read-only") for token in read_only]
        grants += _read_file(file) if file else ()
        if not all(_TOKEN.fullmatch(token) for token, _ in grants):
            raise UsageError("a token must be printable ASCII, without spaces, and not empty")
        if any(_SLIP.fullmatch(token) for token, _ in grants):
            raise UsageError(f"{_NOT_A_TOKEN}; make one with `openssl rand -hex 32`")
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
    grants = list(_parse(path, webencodings.decode(data, webencodings.UTF8, "replace")[0]))
    if not grants:
        raise UsageError(f"{path} holds no token; put one on each line")
    return grants


def _parse(path: str, text: str) -> Iterator[tuple[str, Access]]:
    is_under_remark = False
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        has_remark = _READ_ONLY_REMARK.search(line) is not None
        if not words:
            is_under_remark = has_remark if line.strip() else is_under_remark
            continue
        token, *access = words
        if not _TOKEN.fullmatch(token) or access not in ([], ["read-only"], ["read-write"]):
            raise UsageError(
                f"{path}, line {number}: write a token of printable ASCII, "
                "then read-only or read-write"
            )
        if _SLIP.fullmatch(token):
            raise UsageError(f"{path}, line {number}: {_NOT_A_TOKEN}; write `TOKEN read-only`")
        if not access and (has_remark or is_under_remark or _SAYS_READ_ONLY.search(token)):
            raise UsageError(
                f"{path}, line {number}: this token seems meant to be read-only, and would not "
                "be; write a space after it, then read-only or read-write"
            )
        yield token, "read-only" if access == ["read-only"] else "read-write"
