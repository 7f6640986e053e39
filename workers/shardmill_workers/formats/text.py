"""Bytes become text here: UTF-8, unless a byte order mark or `--encoding` says otherwise."""

import webencodings  # type: ignore[import-untyped, unused-ignore]

from shardmill_workers.errors import DamagedFileError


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
    return nuls > 1 and 50 * nuls > len(text)
