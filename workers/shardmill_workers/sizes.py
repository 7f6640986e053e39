"""Byte counts as people write and read them."""

import re

from shardmill_workers.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# pydantic's parser takes 96 ms to load, and humanfriendly's reads 512Mi as 512,000,000.
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*(?:([KMGT])(I)?)?B?\s*", re.IGNORECASE)


def parse_size(text: str | int, field: str) -> int:
    """Read `5GB` (powers of 1,000), `512MiB` (powers of 1,024) or a plain number of bytes."""
    if match := _SIZE.fullmatch(str(text)):
        power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if size > 0:
            return size
    raise UsageError(f"{field} must be a size above zero such as 5GB or 512MiB: {text!r}", field)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
