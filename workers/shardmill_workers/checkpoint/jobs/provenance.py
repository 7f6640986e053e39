"""`shardmill.json`: what an output was made from, for `--if-needed` and `verify`."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from shardmill_workers import __version__, storage
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE, TRAINER_FOLDER
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs.tags import step_in_name
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.transfer.content import Stored
from shardmill_workers.transfer.outputs import Output

_FORMAT = VersionedJson(None, version=1, most_bytes=256 * MIB)
MOST_COMPARED_BYTES = 64 * MIB
"""A larger side file is known by its version, and not by its bytes."""
_OPTIONS = (
    "format",
    "dp",
    "stage",
    "dtype",
    "max_shard_size",
    "trainable_only",
    "strip_prefix",
    "bare",
    "bundle",
    *("model_key", "model", "merge_lora", "lr", "min_lr", "ep"),
)


def origin(
    state: TrainingState,
    request: ConvertRequest,
    patterns: dict[str, Any] | None,
    side_files: Sequence[Output],
) -> dict[str, Any]:
    """The source is known by the CRCs of its entries, which survive a copy or a move."""
    digest = hashlib.sha256()
    for signature in state.signature:
        digest.update(signature.encode(errors="replace"))
    for content in (c for output in side_files for c in output.contents()):
        if isinstance(content, Stored) and content.size > MOST_COMPARED_BYTES:
            digest.update(content.entry.file.version.encode())
    options = {
        name: value
        for name in _OPTIONS
        if (value := getattr(request, name)) or type(value) is float
    }
    return {"source": digest.hexdigest(), "options": options, "tp_patterns": patterns}


def step_of_run(source: Source) -> int | None:
    """As the run's folders count. Inside the Trainer's, DeepSpeed may count otherwise."""
    if match := TRAINER_FOLDER.fullmatch(locations.name(source.home)):
        return int(match[1])
    named = step_in_name(source.folder.location)
    return source.state.step if named is None else named


def history(source: Source, files: Sequence[FileInfo], request: ConvertRequest) -> dict[str, Any]:
    """The time is the source's, so that a job writes the same bytes whenever it runs."""
    saved = datetime.fromtimestamp(max((file.modified for file in files), default=0), UTC)
    return {
        "source_location": source.folder.title,
        "step": step_of_run(source),
        "saved_at": saved.strftime("%Y-%m-%dT%H:%M:%SZ"),
        **({"watch": request.watch} if request.watch else {}),
    }


def record_bytes(
    origin: dict[str, Any], outputs: Sequence[Output], result: dict[str, Any]
) -> bytes:
    files = {output.name: output.size for output in outputs}
    record = {"release": __version__, **origin, "result": result, "files": files}
    return _FORMAT.dump(record, indent=None)


async def read_record(folder: str) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    with suppress(DamagedFileError):
        if file := await storage.stat(locations.join(folder, RECORD_FILE)):
            record = await _FORMAT.read(file)
            if all(isinstance(record.get(key), dict) for key in ("options", "result", "files")):
                return record
    return None


def is_first_layout(record: dict[str, Any]) -> bool:
    """The first release copied names, a config and a few files without knowing the model."""
    return "release" not in record


async def recorded_files(folder: str) -> set[str]:
    record = await read_record(folder)
    return {RECORD_FILE, *record["files"]} if record else set()
