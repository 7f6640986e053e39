"""The layout of an `.idx` file: a header, then sizes, byte offsets and document boundaries."""

import struct
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill_workers.errors import DamagedFileError, UnsupportedError

Integers = NDArray[np.integer[Any]]
Dialect = Literal["megatron", "deepspeed"]

HEADER = struct.Struct("<9sQBQQ")
LONGEST_SEQUENCE = (1 << 31) - 1

_MAGIC = b"MMIDIDX\0\0"
_LEGACY_MAGIC = b"TNTIDX\0\0"
_AGREED_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5}
CODES: dict[Dialect, dict[str, int]] = {
    "megatron": {**_AGREED_CODES, "uint16": 8},
    "deepspeed": {**_AGREED_CODES, "uint16": 6, "uint32": 7, "uint64": 8},
}


@dataclass(frozen=True)
class IndexLayout:
    code: int
    sequences: int
    boundaries: int
    """One more than the documents: the first boundary is 0, and the last is `sequences`."""

    def size_at(self, sequence: int) -> int:
        return HEADER.size + 4 * sequence

    def offset_at(self, sequence: int) -> int:
        return self.size_at(self.sequences) + 8 * sequence

    def boundary_at(self, boundary: int) -> int:
        return self.offset_at(self.sequences) + 8 * boundary

    @property
    def file_size(self) -> int:
        return self.boundary_at(self.boundaries)

    def header(self) -> bytes:
        return HEADER.pack(_MAGIC, 1, self.code, self.sequences, self.boundaries)


def parse_header(data: bytes, location: str, file_size: int) -> IndexLayout:
    if data.startswith(_LEGACY_MAGIC):
        raise UnsupportedError(
            f"{location} is in Megatron's old `lazy` or `cached` format; "
            "make the dataset again with --dataset-impl mmap, or with shardmill preprocess"
        )
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise DamagedFileError(f"{location} is not the index of a dataset: it lacks 'MMIDIDX'")
    if len(data) < HEADER.size:
        raise DamagedFileError(f"{location} was cut short inside its header; copy it again")
    _, version, *fields = HEADER.unpack(data)
    layout = IndexLayout(*fields)
    if version != 1:
        raise UnsupportedError(f"{location} is an index of version {version}; only 1 is known")
    if layout.code not in CODES["deepspeed"].values():
        raise DamagedFileError(f"{location} has the unknown dtype code {layout.code}")
    # megatron-core's multimodal datasets end with one more byte for each sequence.
    if file_size not in (layout.file_size, layout.file_size + layout.sequences):
        cause = "was cut short" if file_size < layout.file_size else "is too long"
        raise DamagedFileError(
            f"{location} {cause}: it has {file_size:,} bytes, but its {layout.sequences:,} "
            f"sequences need {layout.file_size:,}; copy it again"
        )
    return layout
