"""Output files, and the lanes in which tasks write them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.sizes import MIB
from shardmill_workers.transfer.content import Constant, Content

Segment = Content | Patch

GATHER_BYTES = 48 * MIB
"""The most that keeps two workers and their parent within 300 MB."""


@dataclass(slots=True)
class Output:
    name: str
    segments: Sequence[Segment]

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def has_checksums(self) -> bool:
        return bool(self.segments) and isinstance(self.segments[-1], Patch)

    def contents(self) -> list[Content]:
        """All of a file that holds no checksum of its own."""
        return [segment for segment in self.segments if isinstance(segment, Content)]

    def bounds(self) -> list[int]:
        return list(accumulate((segment.size for segment in self.segments), initial=0))


class Lane(NamedTuple):
    """A stretch of one output that one task writes in order."""

    output: int
    start: int
    stop: int


class Order(IntEnum):
    """How a task goes through its lanes."""

    IN_TURN = 0
    INTERLEAVED = 1
    """All advance together, in the order of the source."""
    GATHERED = 2
    """In turn, `GATHER_BYTES` at a time and without read-ahead: one request to a rank's file then
    brings its pieces of many tensors."""


class LaneGroup(NamedTuple):
    """One task's lanes."""

    lanes: list[Lane]
    order: Order = Order.IN_TURN

    @property
    def size(self) -> int:
        return sum(lane.stop - lane.start for lane in self.lanes)


def signature(outputs: Sequence[Output], groups: Sequence[LaneGroup]) -> str:
    """Changes with the layout of any file or task, so that no job resumes under another."""
    digest = hashlib.sha256()
    for output in outputs:
        known = [crc32(segment.data) for segment in output.segments if type(segment) is Constant]
        digest.update(repr((output.name, output.bounds(), known)).encode())
    for group in groups:
        digest.update(repr(list(map(tuple, group.lanes))).encode())
    return digest.hexdigest()
