"""Decompresses a stream member by member, to know how much of it the checksums vouch for.

The file objects of `bz2` and `lzma`, and so `xopen`, end silently at a damaged later member.
"""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from isal import igzip_lib

from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES
from shardmill_workers.corpus.reading.records import BadFileError
from shardmill_workers.sizes import KIB, MIB

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 64 * KIB

_MOST_LAYERS = 3
_MOST_BYTES_TO_A_CHECKSUM = 256 * MIB
_FEED_BYTES = 32 * KIB  # what follows a member is copied, and members can be tiny
_DAMAGE: Any = (igzip_lib.IsalError, zstd.ZstdError, lzma.LZMAError, OSError)
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # zstd --long=31
_CODECS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)),
    "zstd": (rb"\(\xb5/\xfd|[P-_]\*M\x18", lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW)),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


def peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the start of a stream, and the whole stream. An error stays in its place."""
    taken = b""
    try:
        while len(taken) < HEAD_BYTES and (block := next(blocks, None)) is not None:
            taken += block
    except BadFileError as error:
        blocks = _until(0, str(error), blocks)
    return taken[:HEAD_BYTES], chain([taken], blocks)


class Damage(NamedTuple):
    sound_bytes: int
    """How much of the decompressed stream lies in whole members before it."""
    reason: str


def _until(left: int, reason: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    while left > 0 and (block := next(blocks, None)) is not None:
        yield block[:left]
        left -= len(block)
    raise BadFileError(reason)


class Unpacker:
    """Given the `known` damage that an earlier reading found, it stops before that member."""

    def __init__(self, known: Damage | None = None) -> None:
        self._known = known
        self._rest: Iterator[bytes] = iter(())
        self._layers = self._given = self._confirmed = 0
        self._cause: str | None = None
        self.is_unchecked = False

    def unpacked(self, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
        """Return the start of the decompressed stream, and the stream."""
        head, blocks = peek(blocks)
        while self._layers < _MOST_LAYERS and (codec := compression_of(head)):
            self._layers += 1
            head, blocks = peek(self._decompressed(codec, blocks, self._layers))
        self._rest = blocks
        return peek(_until(*self._known, blocks)) if self._known else (head, blocks)

    def _decompressed(self, codec: str, blocks: Iterator[bytes], layer: int) -> Iterator[bytes]:
        member, given, confirmed = None, 0, 0
        feeds = (b[at : at + _FEED_BYTES] for b in blocks for at in range(0, len(b), _FEED_BYTES))
        for data in feeds:
            while member or (data := data.lstrip(b"\0")):  # zeros may pad between members
                member = member or _CODECS[codec][1]()
                try:
                    output, data = member.decompress(data, BLOCK_BYTES), b""
                except _DAMAGE as error:
                    self._cause = f"the {codec} data is damaged ({error})"
                    raise BadFileError(
                        f"{self._cause}, perhaps in earlier lines too; copy the file again"
                    ) from None
                given += len(output)
                if member.eof:
                    data, member, confirmed = member.unused_data, None, given
                if layer == self._layers:
                    self._given, self._confirmed = given, confirmed
                if output:
                    yield output
                elif member:
                    break
        if member:
            raise BadFileError(f"the {codec} archive was cut short; copy the file again")

    def find_damage(self) -> Damage | None:
        """Read on to the checksum of what was given out. If that is far, set `is_unchecked`."""
        used = 0 if self._known else self._given
        with suppress(BadFileError):  # a cut alters nothing before it
            while self._confirmed < used and next(self._rest, None) is not None:
                if self._given - used > _MOST_BYTES_TO_A_CHECKSUM:
                    self.is_unchecked = self._confirmed < used
                    break
        if self._cause is None or self._confirmed >= used:
            return None
        return Damage(self._confirmed, f"{self._cause}; copy the file again")
