"""A watch's own outputs: how their records mark them, and how they are found and removed."""

import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE
from shardmill_workers.checkpoint.jobs.provenance import read_record
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.pipeline.areas import remove_if_empty
from shardmill_workers.step_field import fixed_part, step_at, with_step
from shardmill_workers.storage import locations
from shardmill_workers.watch.ledger import Step
from shardmill_workers.watch.request import WatchRequest

_MARK = re.compile(r"(\w+):([0-9]{1,9})(\??):(\w+)")


def lasting_name(request: WatchRequest) -> str:
    """For a watch that has no id: the same whenever the same conversions are asked for."""
    conversion = replace(request.conversion(0), overwrite=False, if_needed=False)
    chosen = sorted((name, value) for name, value in vars(conversion).items() if value)
    return hashlib.sha256(repr(chosen).encode()).hexdigest()[:32]


class Outputs:
    def __init__(self, template: str, owner: str) -> None:
        self._template, self.owner = template, owner
        self.above = fixed_part(template).rpartition("/")[0] or "/"

    def folder(self, number: int) -> str:
        return with_step(self._template, number)

    def mark(self, step: Step) -> str:
        return f"{self.owner}:{step.era}{'?' * step.is_era_doubtful}:{step.save}"

    async def record(self, number: int) -> dict[str, Any] | None:
        return await read_record(self.folder(number))

    def own_step(self, number: int, record: dict[str, Any] | None) -> Step | None:
        mark = _MARK.fullmatch(str((record or {}).get("watch")))
        if not record or not mark or mark[1] != self.owner or record.get("step") != number:
            return None
        step = Step(number, str(record.get("source_location")), "converted", has_output=True)
        step.era, step.is_era_doubtful, step.save = int(mark[2]), bool(mark[3]), mark[4]
        return step

    async def written_at(self, number: int) -> float:
        file = await storage.stat(locations.join(self.folder(number), RECORD_FILE))
        return file.modified if file else 0.0

    async def saved_at(self, number: int) -> float:
        """When the output's source was saved, rounded down to a second."""
        record = await self.record(number) or {}
        with suppress(ValueError):
            return datetime.fromisoformat(str(record.get("saved_at"))).timestamp()
        return 0.0

    async def find(self) -> list[Step]:
        """What a watch of the same name has left, as far as the store lets one look."""
        found: list[Step] = []
        with suppress(StorageError):
            for folder in (await storage.list_folder(self.above)).folders:
                if (number := step_at(self._template, folder)) is not None:
                    with suppress(ShardmillError):
                        found += filter(None, [self.own_step(number, await self.record(number))])
        return found

    async def remove(self, number: int) -> bool:
        """False if the output is no longer this watch's. Files that others wrote there stay."""
        folder, record = self.folder(number), await self.record(number)
        if record is None or self.own_step(number, record) is None:
            return record is None
        real = locations.resolve(folder)
        held = {file.location: file.size for file in await storage.walk(folder)}
        names = [name for name in record["files"] if locations.is_safe_relative(name)]
        files = [
            file
            for name in reversed(names)  # indexes are written last, and so go first
            if held.get(file := locations.join(folder, name)) == record["files"][name]
            and locations.resolve(file) == locations.join(real, name)
        ]
        await storage.delete(files)
        # Last, so that a removal that is interrupted can be finished.
        await storage.delete([locations.join(folder, RECORD_FILE)])
        await remove_if_empty(self._folders(folder, names))
        return True

    def _folders(self, folder: str, names: list[str]) -> list[str]:
        """Those that hold only this step's output, the deepest first."""
        shared, found = len(fixed_part(self._template)), set()
        for name in (RECORD_FILE, *names):
            path = locations.join(folder, name)
            while len(path := locations.parent(path)) > shared and path not in found:
                found.add(path)
        return sorted(found, key=len, reverse=True)
