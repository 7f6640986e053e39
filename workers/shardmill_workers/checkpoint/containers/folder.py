"""A folder that may be a checkpoint, and the errors that name its files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, NotReadyError, StorageError, name_some
from shardmill_workers.formats.small_files import read_small_file
from shardmill_workers.formats.text import decode_text
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, Listing, locations

RECORD_FILE = "shardmill.json"
"""Marks a folder as an output of ours."""
ITERATION_FILE = "latest_checkpointed_iteration.txt"
"""Megatron's and verl's pointer to a step."""
LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
POINTERS = (LATEST, LATEST_UNIVERSAL, ITERATION_FILE)
METADATA_FILE = ".metadata"
"""The table of a DCP checkpoint."""
TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
TRAINER_STATE = "trainer_state.json"
"""The last file that the Trainer saves."""
MOST_JSON_BYTES = 256 * MIB
_GATHER = (
    "gather the files of every rank from every node, or use an earlier checkpoint "
    "(--tag newest-complete)"
)


class MissingFilesError(NotReadyError):
    """Each name may be followed by a remark in brackets."""

    def __init__(self, folder: str, names: Sequence[str], remedy: str = _GATHER) -> None:
        super().__init__(f"{folder} lacks {name_some(names)}; {remedy}")
        self.files = [name.partition(" (")[0] for name in names]

    def __reduce__(self) -> tuple[type[DamagedFileError], tuple[object, ...]]:
        return NotReadyError, self.args


def cut_short(location: str) -> NotReadyError:
    return NotReadyError(f"{location} is cut short; copy or save it again")


def refuse_broken_links(links: Iterable[str]) -> None:
    if broken := list(links):
        raise StorageError(
            f"the bundle needs {name_some(broken)}, but the link leads nowhere; "
            "restore its target, or remove the link"
        )


@contextmanager
def blame_file(origin: str, norm: str = "its framework writes it") -> Iterator[None]:
    """Turns the errors of code that trusts a file's structure into one that names the file."""
    try:
        yield
    except EOFError:
        raise cut_short(origin) from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error!s:.200}" if isinstance(error, KeyError) else f"{error!s:.300}"
        raise DamagedFileError(
            f"{origin} is not as {norm}: {cause}; copy or save it again"
        ) from error


async def read_json(file: FileInfo) -> dict[str, Any]:
    return parse_json(await read_small_file(file, MOST_JSON_BYTES), file.location)


def parse_json(data: bytes, location: str) -> dict[str, Any]:
    """Of a file that a framework may still be writing."""
    text = decode_text(data, location)
    with blame_file(location, "JSON is written"):
        try:
            return {**json.loads(text)}
        except json.JSONDecodeError as error:
            if text.rstrip().endswith("}") and error.pos < len(text.rstrip()):
                raise
            raise EOFError from None


@dataclass
class Folder:
    location: str
    listing: Listing
    chosen: FileInfo | None = None
    """The file that the user named, in which case the listing has no other."""

    @classmethod
    async def read(cls, location: str) -> "Folder":
        return cls(location, await storage.list_folder(location))

    @property
    def name(self) -> str:
        return locations.name(self.location)

    @property
    def title(self) -> str:
        """What the user knows it as."""
        return self.chosen.location if self.chosen else self.location

    @cached_property
    def files(self) -> dict[str, FileInfo]:
        return {locations.name(file.location): file for file in self.listing.files}

    @cached_property
    def folders(self) -> dict[str, str]:
        return {locations.name(folder): folder for folder in self.listing.folders}

    @property
    def is_empty(self) -> bool:
        return not self.listing.files and not self.listing.folders

    async def below(self, name: str) -> "Folder":
        return await Folder.read(locations.join(self.location, name))

    def require(self, names: Sequence[str]) -> list[FileInfo]:
        if missing := [name for name in names if name not in self.files]:
            raise MissingFilesError(self.location, missing)
        return [self.files[name] for name in names]


def is_dcp(folder: Folder) -> bool:
    """Also one whose metadata, which comes last, is not there yet."""
    return any(name == METADATA_FILE or name.endswith(".distcp") for name in folder.files)
