"""Reads configs and lists of files."""

import json
from typing import Any

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, ShardmillError
from shardmill_workers.formats.text import decode_text
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo


async def read_small_file(file: FileInfo, limit: int = 64 * MIB) -> bytes:
    if file.size > limit:
        raise ShardmillError(f"{file.location} has {file.size:,} bytes; the limit is {limit:,}")
    return bytes(await storage.read(file)) if file.size else b""


def parse_json_object(data: bytes, location: str) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data, location))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{location} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{location} does not hold a JSON object")
    return value
