"""A sorted run is a scratch file of documents in output order. Any slots of it can be read alone.

Its range of positions is cut into equal slots. The file holds where each slot starts, then a row
for each sequence, then the tokens.
"""

from typing import TypedDict

import numpy as np

from shardmill_workers import storage
from shardmill_workers.corpus.scratch import ScratchFile, describe
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.formats.indexed import as_bytes
from shardmill_workers.storage import ByteRange, FileInfo

SLOTS = 256

_ROW = np.dtype([("position", "<i8"), ("size", "<i4")])


class SortedRun(TypedDict):
    file: ScratchFile
    sequences: int


def slot_start(positions: range, slot: int) -> int:
    return positions.start + len(positions) * slot // SLOTS


async def write_run(location: str, sequences: Sequences, positions: range) -> SortedRun:
    """`sequences` are in order, and all within `positions`."""
    rows = np.empty(len(sequences.sizes), _ROW)
    rows["position"], rows["size"] = sequences.positions, sequences.sizes
    starts = [slot_start(positions, slot) for slot in range(SLOTS + 1)]
    first_rows = np.searchsorted(sequences.positions, starts)
    first_bytes = sequences.token_starts()[first_rows] * sequences.ids.itemsize
    table = np.stack([first_rows * _ROW.itemsize, rows.nbytes + first_bytes], axis=1)
    buffers = [as_bytes(table.nbytes + table, "<i8"), as_bytes(rows), as_bytes(sequences.ids)]
    async with storage.create(location, sum(map(len, buffers))) as writer:
        await writer.write(*buffers)
    return SortedRun(file=await describe(location), sequences=len(rows))


async def read_slots(run: ScratchFile, slots: range, dtype: str) -> Sequences:
    """Takes three requests, however many documents there are."""
    file = FileInfo(**run)
    table = np.frombuffer(await storage.read(file, 0, 16 * (SLOTS + 1)), "<i8").reshape(-1, 2)
    starts, lengths = table[slots.start], table[slots.stop] - table[slots.start]
    if not lengths[0]:
        return Sequences.joined([], dtype)
    ranges = [ByteRange(file, int(at), int(size)) for at, size in zip(starts, lengths, strict=True)]
    row_bytes, token_bytes = await storage.read_ranges(ranges)
    rows = np.frombuffer(row_bytes, _ROW)
    return Sequences(np.frombuffer(token_bytes, dtype), rows["size"], rows["position"])
