"""Files that are read whole: configs, vocabularies, and shardmill's own versioned JSON."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.formats.text import decode_text
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo

T = TypeVar("T")


async def read_small_file(file: FileInfo, limit: int = 64 * MIB) -> bytes:
    if file.size > limit:
        raise DamagedFileError(f"{file.location} has {file.size:,} bytes; the limit is {limit:,}")
    return bytes(await storage.read(file)) if file.size else b""


def parse_json_object(data: bytes, location: str) -> dict[str, Any]:
    try:  # msgspec would refuse what Python writes for NaN, and for a path that is not UTF-8
        value = json.loads(decode_text(data, location))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{location} is not whole JSON: {error}") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{location} does not hold a JSON object")
    return value


async def read_json_object(file: FileInfo, limit: int = 64 * MIB) -> dict[str, Any]:
    return parse_json_object(await read_small_file(file, limit), file.location)


class VersionedJson(NamedTuple):
    name: str | None
    """The value of `format`, in files that have one."""
    version: int
    most_bytes: int
    if_newer: str = "upgrade shardmill"

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {**({"format": self.name} if self.name else {}), "version": self.version, **fields}

    def dump(self, fields: Mapping[str, Any], indent: int | None = 1) -> bytes:
        return f"{json.dumps(self.stamp(fields), indent=indent)}\n".encode()

    def check(self, record: object, where: str) -> dict[str, Any]:
        if not isinstance(record, Mapping) or (self.name and record.get("format") != self.name):
            raise DamagedFileError(f"{where} is not in the format {self.name!r}")
        version = record.get("version")
        if type(version) is not int or version < 1:
            raise DamagedFileError(f"{where} is damaged: its version is {version!r:.40}")
        if version > self.version:
            raise UnsupportedError(
                f"{where} was written by a newer shardmill (it has version {version}, and this "
                f"release reads up to {self.version}); {self.if_newer}"
            )
        return dict(record)

    async def read(self, file: FileInfo) -> dict[str, Any]:
        return self.check(await read_json_object(file, self.most_bytes), file.location)

    async def read_as(self, file: FileInfo, shape: type[T]) -> T:
        import msgspec  # which takes 8 ms to load, and no conversion needs

        try:
            return msgspec.convert(await self.read(file), shape)
        except msgspec.ValidationError as error:
            raise DamagedFileError(f"{file.location} is damaged: {error}") from None
