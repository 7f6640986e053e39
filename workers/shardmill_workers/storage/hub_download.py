"""Files of a model on the Hugging Face hub, in the cache that transformers uses too."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import PassingStorageError, StorageError
from shardmill_workers.storage import locations
from shardmill_workers.storage.base import changed
from shardmill_workers.storage.hub_client import HubClient, Place, refusal
from shardmill_workers.storage.network import TIMEOUT_VARIABLE

_FILES_AT_ONCE = 4


async def download(model: str, patterns: Sequence[str]) -> Path:
    """Return a folder with those top-level files of `NAME[@REVISION]` that match a pattern.

    They are all of one commit. The folder may hold more, from earlier downloads. If the hub cannot
    be asked, what the cache has will do.
    """
    name, _, revision = model.partition("@")
    place, failure = Place("model", name, revision or "main"), f"cannot fetch {model} from the hub"
    if not locations.is_safe_relative(f"{name}/{place.revision}"):
        raise StorageError(f"{failure}: that is not the name of a model")
    client = HubClient()
    try:
        entries = await client.tree(place, failure, recursive=False)
    except StorageError:
        if folder := await asyncio.to_thread(_cached, place, patterns):
            return folder
        raise
    files = (entry["path"] for entry in entries if entry["type"] == "file")
    wanted = [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]
    if not wanted:
        raise StorageError(f"{model} has none of these files on the hub: {', '.join(patterns)}")
    disable_progress_bars()
    if os.environ.get(TIMEOUT_VARIABLE):  # otherwise the library's own time-outs hold
        seconds = max(1, round(client.timeout))
        constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = seconds
    folders = await map_bounded(
        lambda file: asyncio.to_thread(fetch_file, place._replace(path=file), failure),
        wanted,
        _FILES_AT_ONCE,
    )
    if len(set(folders)) > 1:
        raise changed(model)
    return folders[0]


def _cached(place: Place, patterns: Sequence[str]) -> Path | None:
    with suppress(OSError, ValueError):
        folder = Path(
            snapshot_download(
                place.name,
                revision=place.revision,
                allow_patterns=list(patterns),
                local_files_only=True,
            )
        )
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    return None


def fetch_file(place: Place, failure: str) -> Path:
    """The library retries, and resumes a download that broke off."""
    try:
        path = hf_hub_download(place.name, place.path, revision=place.revision)
    except Exception as error:  # the kinds vary by release, and their messages name endpoints
        for source in (error, error.__cause__):
            if (answer := getattr(source, "response", None)) is not None:
                code = answer.headers.get("x-error-code")
                raise refusal(answer.status_code, code, failure) from None
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"{failure}: {error.strerror}; check HF_HOME") from None
        raise PassingStorageError(
            f"{failure}: {place.path} did not arrive ({type(error.__cause__ or error).__name__}); "
            f"try again, or raise {TIMEOUT_VARIABLE}"
        ) from None
    return Path(path).parent
