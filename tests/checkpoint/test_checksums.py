"""Whatever ranges tasks read, and in whatever order, just the damaged entries are found."""

import random
import zlib
from array import array
from itertools import accumulate

import pytest

from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer import checksums
from shardmill_workers.transfer.checksums import Coverage, ReadLog
from shardmill_workers.transfer.content import FILE_SHIFT
from shardmill_workers.transfer.entries import EntryLayout, EntryTable, Sources

FIRST = 1 << FILE_SHIFT


def sources_of(blobs):
    sizes, file = tuple(map(len, blobs)), FileInfo("/file", 0, "")
    layout = EntryLayout(tuple(map(str, range(len(blobs)))), tuple(accumulate(sizes)), sizes)
    table = EntryTable(file, FIRST, "", layout, array("I", map(zlib.crc32, blobs)))
    return Sources([file], {FIRST: table})


@pytest.mark.parametrize("only_those_read", [False, True])
def test_just_the_damaged_entries_are_found(only_those_read, monkeypatch):
    monkeypatch.setattr(checksums, "_MOST_RANGES", 2)
    for seed in range(300):
        chance = random.Random(seed)
        blobs = [bytearray(chance.randbytes(chance.randrange(1, 30))) for _ in range(8)]
        sources, logs, touched = sources_of(blobs), [ReadLog() for _ in range(3)], set()
        damaged = {index for index in range(8) if chance.random() < 0.3}
        for index in damaged:
            blobs[index][chance.randrange(len(blobs[index]))] ^= 1
        for index in chance.choices(range(8), k=9):
            entry, step = sources.entry(FIRST + index), chance.choice([1, 4, 30])
            for start in (at for at in range(0, entry.size, step) if chance.random() < 0.95):
                data = blobs[index][start : start + step]
                chance.choice(logs).add(entry, (start, len(data), zlib.crc32(data)))
                touched.add(index)
        audit = Coverage(log.packed() for log in logs).audit(sources, only_those_read)
        rest = ReadLog()
        for read in (read for content in audit.unread for read in content.parts(0, content.size)):
            data = blobs[read.entry.number - FIRST][read.start :][: read.length]
            rest.add(read.entry, (read.start, read.length, zlib.crc32(data)))
        found = Coverage([rest.packed()]).damaged_after(audit, sources)
        expected = damaged & touched if only_those_read else damaged
        assert [entry.number - FIRST for entry in found] == sorted(expected), seed


def test_entries_that_were_read_whole_take_no_room_in_a_log():
    sources, log = sources_of([b"data"] * 1000), ReadLog()
    for index in range(1000):
        log.add(sources.entry(FIRST + index), (0, 4, zlib.crc32(b"data")))
    assert len(log.packed()) < 50
