"""`shardmill.json`: what an output was made from, for `--if-needed` and `verify`."""

import hashlib
import json
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import locations

RECORD_FILE = "shardmill.json"
_VERSION = 1


def source_digest(checkpoint: Checkpoint) -> str:
    """Made of the CRCs of the source's entries, so that it survives a copy or a move."""
    digest = hashlib.sha256()
    for file in checkpoint.files:
        digest.update(file.signature.encode(errors="replace"))
    return digest.hexdigest()


def record_bytes(source: str, options: dict[str, Any], files: int, size: int) -> bytes:
    record = {"version": _VERSION, "source": source, "options": options}
    return json.dumps({**record, "files": files, "bytes": size}, indent=2).encode() + b"\n"


async def read_record(folder: str) -> dict[str, Any] | None:
    file = await storage.stat(locations.join(folder, RECORD_FILE))
    if file is None or not 0 < file.size < MIB:
        return None
    try:
        record = json.loads(bytes(await storage.read(file)))
        is_newer = record["version"] > _VERSION
        is_sound = is_newer or (
            isinstance(record["options"], dict) and record["files"] >= 0 and record["bytes"] >= 0
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if is_newer:
        raise UnsupportedError(f"{file.location} is from a newer shardmill; upgrade this one")
    return dict(record) if is_sound else None
