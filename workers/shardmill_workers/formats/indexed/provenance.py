"""The record beside a dataset: which job wrote which files, from what, with which tokenizer."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.indexed.manifest import FileName
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo
from shardmill_workers.storage.scope import is_allowed

RECORD_SUFFIX = ".record.json"
SHARD_NUMBER = re.compile(r"-[0-9]{5}$")

_FORMAT = VersionedJson("shardmill-dataset-record", version=1, most_bytes=64 * MIB)
_Ending = Annotated[str, msgspec.Meta(pattern=r"^((-[0-9]{5})?\.(bin|idx)|\.manifest\.json)\Z")]


class TokenizerRecord(msgspec.Struct, frozen=True):
    name: str
    identity: str
    vocab_size: int
    files: dict[Literal["tokenizer", "tokenizer_type", "vocab_file", "merge_file"], str] = {}
    """The request's fields that find it again."""


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    job: str
    tokenizer: TokenizerRecord | None = None
    eod_id: int | None = None
    """The token that ends every document."""
    sources: list[str] = []
    options: dict[str, Any] = {}
    holdouts: list[FileName] = []
    """The datasets beside it that were held out of it."""
    files: dict[_Ending, int] = {}
    """The size of each, by what follows the dataset's name, so that it may be renamed."""

    def to_bytes(self) -> bytes:
        return _FORMAT.dump(msgspec.to_builtins(self))

    def describes(self, prefix: str, files: Iterable[FileInfo]) -> bool:
        """It does not if another program has written the dataset anew."""
        return all(self.files.get(f.location.removeprefix(prefix)) == f.size for f in files)


async def read_provenance(prefix: str) -> Provenance | None:
    location = prefix + RECORD_SUFFIX
    if not is_allowed(location) or (file := await storage.stat(location)) is None:
        return None
    try:
        return await _FORMAT.read_as(file, Provenance)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}; copy it again, or remove it to go on without") from None
