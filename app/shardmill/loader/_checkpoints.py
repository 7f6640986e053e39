"""The folder of states that a loader saves by itself."""

import logging
import os
import re
import uuid
from contextlib import suppress
from typing import Any

from shardmill.loader._errors import SettingsError
from shardmill.loader._shuffle import digest
from shardmill.loader._state import STATE, check_state
from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, StorageError
from shardmill_workers.retrying import retried
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.os_errors import explained

Saved = dict[str, Any]
"""A state, with the run's `global_batch_size`, its `interval`, and the step `since` which all
its settings have held. From those, the position at a nearby step follows."""

_NAME = re.compile(r"step-([0-9]{9,19})\.json")
_UNFINISHED = re.compile(r"\.step-[0-9]+\.json\.[0-9a-f]{32}")
_ABANDONED_SECONDS = 600
_RETRY_SECONDS = 1

_log = logging.getLogger("shardmill.loader")


async def find(folder: str, step: int | None) -> tuple[Saved, str, bool] | None:
    """The state at `step` or the newest; its file; and whether that is the folder's last as is."""
    # A quicker rank may just be replacing a state, as it saves where this run starts.
    return await retried(lambda: _find(folder, step), _RETRY_SECONDS, StorageError)


async def _find(folder: str, step: int | None) -> tuple[Saved, str, bool] | None:
    files = _states((await storage.list_folder(folder)).files)
    if step is not None:
        saved, location = await _find_step(folder, files, step)
        return saved, location, step == max(files) and location == files[step].location
    for number in sorted(files, reverse=True):
        if whole := await _read(files[number], number):
            return whole, files[number].location, number == max(files)
    if files:
        raise DamagedFileError(
            f"every loader checkpoint in {folder} is damaged; restore one, or pass resume_step=0 "
            "to start the data from its beginning"
        )
    return None


async def _find_step(folder: str, files: dict[int, FileInfo], step: int) -> tuple[Saved, str]:
    later = sorted(number for number in files if number >= step)
    earlier = sorted(number for number in files if number < step)
    # Only the last of the earlier ones: any change of settings is saved where it takes effect.
    for number in later + earlier[-1:]:
        saved = await _read(files[number], number)
        if saved and saved["since"] <= step <= number + saved["interval"]:
            samples = saved["samples"] + (step - number) * saved["global_batch_size"]
            return {**saved, "step": step, "samples": samples}, files[number].location
    held = f"those of steps {', '.join(map(str, sorted(files)))}" if files else "none"
    raise SettingsError(
        f"no loader checkpoint in {folder} tells where the data stood at step {step}: "
        f"it has {held}; check checkpoint_dir and resume_step",
        "resume_step",
    )


async def _read(file: FileInfo, step: int) -> Saved | None:
    try:
        saved = check_state(await STATE.read(file), file.location)
        if saved.pop("checksum", None) != digest(saved) or saved["step"] != step:
            raise DamagedFileError(f"{file.location} does not match its checksum or its name")
    except DamagedFileError as error:
        _log.warning("Skipping a damaged loader checkpoint: %s", error)
        return None
    return saved


def _states(files: list[FileInfo]) -> dict[int, FileInfo]:
    matches = ((_NAME.fullmatch(locations.name(file.location)), file) for file in files)
    return {int(match[1]): file for match, file in matches if match}


async def save(folder: str, saved: Saved, keep: int, drop_later: bool) -> str:
    """Tensor-parallel peers may all do this at once: they write the same bytes."""
    step = saved["step"]
    location = locations.join(folder, f"step-{step:09}.json")
    await _write(location, STATE.dump({**saved, "checksum": digest(saved)}))
    files = (await storage.list_folder(folder)).files
    states = _states(files)
    dropped = sorted(number for number in states if number <= step)[:-keep]
    if drop_later and (later := sorted(number for number in states if number > step)):
        _log.info("Removing the loader checkpoints of steps %s, which this run replaces", later)
        dropped += later
    now = max((file.modified for file in states.values()), default=0.0)
    abandoned = [
        file
        for file in files
        if _UNFINISHED.fullmatch(locations.name(file.location))
        and file.modified < now - _ABANDONED_SECONDS
    ]
    await storage.delete([file.location for file in [*(states[n] for n in dropped), *abandoned]])
    return location


async def _write(location: str, data: bytes) -> None:
    if locations.is_url(location):  # an object appears whole or not at all
        await storage.write_file(location, data)
        return
    folder, name = os.path.split(location)
    unfinished = os.path.join(folder, f".{name}.{uuid.uuid4().hex}")
    # Not through `storage`, whose writer needs threads: this may run while Python exits.
    with explained("write", location):
        os.makedirs(folder, exist_ok=True)
        with open(unfinished, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, location)
        descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)
