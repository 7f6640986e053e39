"""Writes the CRCs of files that several tasks built, once all their stretches are known."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.formats.zip_writer import Patch
from shardmill_workers.pipeline.plan import Advance, Staging
from shardmill_workers.transfer.checksums import RangeCrc, whole_crc
from shardmill_workers.transfer.outputs import Output
from shardmill_workers.transfer.packing import Packed
from shardmill_workers.transfer.uploads import Fill

_PATCHES_AT_ONCE = 16


class Seal(NamedTuple):
    """A patch that waits for the CRCs of several lanes."""

    output: int
    name: str
    offset: int
    patch: Patch
    covered: list[tuple[int, int]]
    """For each of its CRCs: the segment, and that segment's size."""


def seals_of(outputs: Sequence[Output], late_patches: Mapping[int, list[int]]) -> list[Seal]:
    seals = []
    for number, indices in late_patches.items():
        output = outputs[number]
        segments, bounds = output.segments, output.bounds()
        for index in indices:
            patch = segments[index]
            assert isinstance(patch, Patch)
            covered = [(index - back, segments[index - back].size) for _, back in patch.slots]
            seals.append(Seal(number, output.name, bounds[index], patch, covered))
    return seals


async def fill_seals(
    seals: Packed[list[Seal]], written: list[list[int]], _advance: Advance
) -> list[Fill]:
    return [(seal.output, seal.offset, data) for seal, data in _filled(seals, written)]


async def write_seals(
    shared: tuple[Packed[list[Seal]], Staging], written: list[list[int]], _advance: Advance
) -> None:
    seals, staging = shared

    async def write(filled: tuple[Seal, bytes]) -> None:
        seal, data = filled
        async with storage.write_at(staging.path(seal.name), seal.offset) as writer:
            await writer.write(data)

    await map_bounded(write, _filled(seals, written), _PATCHES_AT_ONCE)


def _filled(seals: Packed[list[Seal]], written: list[list[int]]) -> Iterator[tuple[Seal, bytes]]:
    stretches: defaultdict[tuple[int, int], list[RangeCrc]] = defaultdict(list)
    for number, segment, start, length, crc in written:
        stretches[number, segment].append((start, length, crc))
    for seal in seals.unpacked():
        crcs = [whole_crc(stretches[seal.output, index], size) for index, size in seal.covered]
        yield seal, seal.patch.filled(crcs)
