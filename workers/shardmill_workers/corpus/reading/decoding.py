"""Turns a stream of a file's bytes into UTF-8: undoes compression, then UTF-16 or UTF-32."""

import bz2
import codecs
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, Protocol, cast

from zlib_ng import zlib_ng

from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES
from shardmill_workers.corpus.reading.records import NOT_UTF8, BadFileError
from shardmill_workers.sizes import KIB, MIB

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 64 * KIB

_MOST_LAYERS = 3
_MOST_BYTES_TO_A_CHECKSUM = 256 * MIB
_FEED_BYTES = 32 * KIB  # what follows a member is copied, and members can be tiny
_DAMAGE = (cast(type[Exception], zlib_ng.error), zstd.ZstdError, lzma.LZMAError, OSError)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Gzip:
    """Keeps the input that it has not used yet, as the other decompressors do."""

    def __init__(self) -> None:
        self._inner = zlib_ng.decompressobj(wbits=31)
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return output


def _zstd() -> _Decompressor:
    # Dumps made with `zstd --long=31` are refused by default.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


_CODECS: dict[str, tuple[bytes, Callable[[], _Decompressor]]] = {
    "gzip": (rb"\x1f\x8b", _Gzip),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


def is_utf8(head: bytes) -> bool:
    return json.detect_encoding(head).startswith("utf-8")


class Damage(NamedTuple):
    sound_bytes: int
    """How much of the decompressed stream lies in whole members before it."""
    reason: str


class _Layer:
    """One decompression. A member's checksum comes at its end, after its data was given out."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self.given = self.confirmed = 0
        self.damage: str | None = None

    def decompressed(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Read every member. The standard file objects stop silently at a damaged later one."""
        member: _Decompressor | None = None
        for block in blocks:
            for at in range(0, len(block), _FEED_BYTES):
                data = block[at : at + _FEED_BYTES]
                while True:
                    if member is None:
                        if not (data := data.lstrip(b"\0")):  # padding between members
                            break
                        member = _CODECS[self._codec][1]()
                    output, data = self._feed(member, data), b""
                    self.given += len(output)
                    if member.eof:
                        data, member, self.confirmed = member.unused_data, None, self.given
                    elif not output:
                        break
                    if output:
                        yield output
        if member is not None:
            raise BadFileError(f"the {self._codec} archive was cut short; copy the file again")

    def _feed(self, member: _Decompressor, data: bytes) -> bytes:
        try:
            return member.decompress(data, BLOCK_BYTES)
        except _DAMAGE as error:
            self.damage = f"the {self._codec} data is damaged ({error})"
            raise BadFileError(
                f"{self.damage}, perhaps in earlier lines too; copy the file again"
            ) from None


def _transcoded(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    # A lone surrogate passes, to be found in its own record.
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        for block in blocks:
            yield decoder.decode(block).encode("utf-8", "surrogatepass")
        yield decoder.decode(b"", final=True).encode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise BadFileError(f"{NOT_UTF8}, or copy it again if it was cut short") from None


def _failing(error: BadFileError) -> Iterator[bytes]:
    yield from ()
    raise error


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the start of a stream, and the whole stream. An error stays in its place."""
    taken = bytearray()
    try:
        for block in blocks:
            taken += block
            if len(taken) >= HEAD_BYTES:
                break
    except BadFileError as error:
        blocks = _failing(error)
    return bytes(taken[:HEAD_BYTES]), chain([bytes(taken)], blocks)


def _until(damage: Damage, blocks: Iterator[bytes]) -> Iterator[bytes]:
    left = damage.sound_bytes
    while left and (block := next(blocks, None)) is not None:
        yield block[:left]
        left -= min(left, len(block))
    raise BadFileError(damage.reason)


class Unpacker:
    """Decompresses one file, and tells afterwards whether its checksums vouch for what was read.

    Given the `known` damage that an earlier reading found, it stops where they cease to.
    """

    def __init__(self, known: Damage | None = None) -> None:
        self._known = known
        self._layers: list[_Layer] = []
        self._rest: Iterator[bytes] = iter(())
        self.is_unchecked = False

    def unpacked(self, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
        """Return the start of the decompressed stream, and the stream."""
        head, blocks = _peek(blocks)
        for _ in range(_MOST_LAYERS):
            if codec := compression_of(head):
                self._layers.append(layer := _Layer(codec))
                head, blocks = _peek(layer.decompressed(blocks))
        self._rest = blocks
        return _peek(_until(self._known, blocks)) if self._known else (head, blocks)

    def find_damage(self) -> Damage | None:
        """Read on to the checksum of what was given out. If that is far, set `is_unchecked`."""
        if self._known or not self._layers:
            return None
        inner = self._layers[-1]
        used = inner.given
        with suppress(BadFileError):  # a cut alters nothing before it
            while inner.confirmed < used and next(self._rest, None) is not None:
                if inner.given - used > _MOST_BYTES_TO_A_CHECKSUM:
                    self.is_unchecked = inner.confirmed < used
                    break
        cause = next((layer.damage for layer in self._layers if layer.damage), None)
        if cause is None or inner.confirmed >= used:
            return None
        return Damage(inner.confirmed, f"{cause}; copy the file again")


def as_utf8(head: bytes, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    if is_utf8(head):
        return head, blocks
    return _peek(_transcoded(blocks, json.detect_encoding(head)))
