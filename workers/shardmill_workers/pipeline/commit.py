"""Publishes a job's output on a local disk, whole or not at all."""

import os
import shutil
from fnmatch import fnmatchcase

from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Destination, Staging
from shardmill_workers.storage.os_errors import explained


class Publication:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        parent, name = os.path.split(destination.folder)
        self._work = os.path.join(parent, f".{name}.shardmill")
        files = os.path.join(self._work, "files")
        self.staging = Staging(files, files, (), os.path.join(self._work, "scratch"))

    def _old_entries(self) -> list[str]:
        folder, owns = self._destination.folder, self._destination.owns or ("*",)
        names = os.listdir(folder) if os.path.exists(folder) else []
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in owns)]

    async def prepare(self) -> None:
        with explained("write", self._destination.folder):
            if self._old_entries() and not self._destination.overwrite:
                raise ShardmillError(
                    f"{self._destination.folder} is not empty; pass --overwrite to replace it"
                )
            await self.discard()
            os.makedirs(self.staging.files)

    async def commit(self) -> None:
        folder = self._destination.folder
        with explained("write", folder):
            os.makedirs(folder, exist_ok=True)
            for name in self._old_entries():
                os.rename(os.path.join(folder, name), os.path.join(self._work, f"old-{name}"))
            for name in os.listdir(self.staging.files):
                os.rename(os.path.join(self.staging.files, name), os.path.join(folder, name))
            for location, text in self._destination.pointers:
                with open(location, "w") as pointer:
                    pointer.write(text)
        await self.discard()

    async def discard(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
