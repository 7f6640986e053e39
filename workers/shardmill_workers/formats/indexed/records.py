"""The small, versioned JSON files that describe a dataset or a place in one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.formats.text import decode_text
from shardmill_workers.storage import FileInfo

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
FileName = Annotated[str, msgspec.Meta(pattern=r"^[^/\x00]+\Z")]


@dataclass(frozen=True)
class RecordFormat:
    name: str
    version: int
    most_bytes: int

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def dump(self, fields: Mapping[str, Any]) -> bytes:
        return f"{json.dumps(self.stamp(fields), indent=1)}\n".encode()

    def check(self, record: object, where: str) -> dict[str, Any]:
        if not isinstance(record, Mapping) or record.get("format") != self.name:
            raise DamagedFileError(f"{where} is not in the format {self.name!r}")
        version = record.get("version")
        if type(version) is not int or version < 1:
            raise DamagedFileError(f"{where} is damaged: its version is {version!r:.40}")
        if version > self.version:
            raise UnsupportedError(
                f"{where} has version {version}, and this release reads up to {self.version}; "
                "upgrade shardmill"
            )
        return dict(record)

    async def read(self, file: FileInfo) -> dict[str, Any]:
        if file.size > self.most_bytes:
            raise DamagedFileError(
                f"{file.location} has {file.size:,} bytes; the limit is {self.most_bytes:,}"
            )
        try:
            data = bytes(await storage.read(file)) if file.size else b""
            record = json.loads(decode_text(data, file.location))
        except (ValueError, RecursionError) as error:
            raise DamagedFileError(f"{file.location} is not whole JSON: {error}") from error
        return self.check(record, file.location)

    async def read_as(self, file: FileInfo, shape: type[T]) -> T:
        try:
            return msgspec.convert(await self.read(file), shape)
        except msgspec.ValidationError as error:
            raise DamagedFileError(f"{file.location} is damaged: {error}") from None
