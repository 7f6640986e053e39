"""Bytes become text here: UTF-8, unless a byte order mark or `--encoding` says otherwise."""

import codecs
from collections.abc import Iterator
from itertools import chain

import webencodings  # type: ignore[import-untyped, unused-ignore]

from shardmill_workers.errors import DamagedFileError

_INVALID = "shardmill.invalid"
codecs.register_error(_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


def decode_text(data: bytes, location: str) -> str:
    """The text of a small file, such as a config or a vocabulary, without its byte order mark."""
    try:
        text: str = webencodings.decode(data, webencodings.UTF8, "strict")[0]
    except UnicodeDecodeError as error:
        raise DamagedFileError(
            f"{location} is not valid text at byte {error.start:,}; save it as UTF-8"
        ) from None
    if is_full_of_nuls(text):
        raise DamagedFileError(f"{location} is full of NUL bytes; save it as UTF-8")
    return text


def is_full_of_nuls(text: str) -> bool:
    """As UTF-16 or UTF-32 is when taken for UTF-8. A stray one does not count."""
    nuls = text.count("\0")
    return nuls > 1 and (4 if nuls < 8 else 50) * nuls > len(text)


def is_utf8(head: bytes, encoding: str) -> bool:
    """Whether a stream that starts so is to be read as UTF-8."""
    is_marked = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig") and not is_marked


def as_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """What does not decode comes out as invalid UTF-8, for the reader to name its line."""
    name = codecs.lookup(encoding).name
    if name.startswith("utf-32"):  # the web knows no UTF-32, and takes its mark for UTF-16's
        first = next(blocks, b"")
        if name == "utf-32" and not first.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            name = "utf-32-le"
        texts = codecs.iterdecode(chain([first], blocks), name, _INVALID)
    else:
        codec = codecs.lookup("utf-16-le" if name == "utf-16" else name)
        texts, _ = webencodings.iter_decode(blocks, webencodings.Encoding(name, codec), _INVALID)
    for text in texts:
        yield text.encode("utf-8", "surrogateescape")
