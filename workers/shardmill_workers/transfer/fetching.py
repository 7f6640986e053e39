"""Reads the runs of many parts in few requests, and checksums each byte once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from zlib_ng.zlib_ng import crc32, crc32_combine

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import ByteRange, FileInfo, locations
from shardmill_workers.transfer.checksums import ReadLog
from shardmill_workers.transfer.content import Comb, Content, Read, Run, reads_of, value_of

_REQUEST_BYTES = 8 * MIB
_SAMPLES_AT_ONCE = 256


@dataclass(slots=True)
class _Request:
    file: FileInfo
    start: int
    stop: int
    runs: list[Run]


def _coalesce(runs: Sequence[Run]) -> list[_Request]:
    requests: list[_Request] = []
    request, gap = None, 0
    for run in sorted(runs, key=lambda run: (run.entry.number, run.start)):
        file, start = run.entry.file, run.entry.offset + run.start
        stop = start + run.length
        if request is None or request.file is not file:
            request, gap = None, storage.traits(file.location).gap_bytes
        if request and start <= request.stop + gap and stop - request.start <= _REQUEST_BYTES:
            request.stop = max(request.stop, stop)
            request.runs.append(run)
        else:
            requests.append(request := _Request(file, start, stop, [run]))
    return requests


def _distribute(request: _Request, data: memoryview, log: ReadLog) -> None:
    for entry, grouped in groupby(request.runs, key=lambda run: run.entry):
        runs, base = list(grouped), entry.offset - request.start
        crc, first, position = 0, runs[0].start, runs[0].start
        for run in runs:
            start, stop = run.start, run.start + run.length
            run.data = data[base + start : base + stop]
            run.crc = crc32(run.data)
            if start > position and log.with_gaps:  # padding, which the entry's CRC covers too
                crc, position = crc32(data[base + position : base + start], crc), start
            elif start > position:
                log.add(entry, (first, position - first, crc))
                crc, first, position = 0, start, start
            if start == position:
                crc, position = crc32_combine(crc, run.crc, run.length), stop
            elif stop > position:
                crc, position = crc32(data[base + position : base + stop], crc), stop
        log.add(entry, (first, position - first, crc))


class _Table:
    """Combs that lie side by side in the same stripes: a row of it is read from each stripe."""

    def __init__(self, combs: list[Comb]) -> None:
        self._combs, self._start = combs, combs[0].offset
        stop = max(comb.offset + comb.piece for comb in combs)
        self._parts = [part for row in combs[0].stripes for part in row.parts(self._start, stop)]
        self.runs = [r for part in self._parts for r in reads_of(part) if isinstance(r, Run)]

    def cut(self) -> None:
        import numpy as np

        joined = b"".join(value_of(part, set()) for part in self._parts)
        table = np.frombuffer(joined, "uint8").reshape(len(self._combs[0].stripes), -1)
        for comb in self._combs:
            first = comb.offset - self._start
            whole = memoryview(table[:, first : first + comb.piece].tobytes())
            comb.data = whole[comb.start : comb.start + comb.length]
            comb.crc = crc32(comb.data)


def _tables(combs: Iterable[Comb]) -> list[_Table]:
    groups: list[list[Comb]] = []
    for comb in sorted(combs, key=lambda comb: (id(comb.stripes), comb.offset)):
        last = groups[-1][-1] if groups else None
        if last and last.stripes is comb.stripes and comb.offset <= last.offset + 2 * last.piece:
            groups[-1].append(comb)
        else:
            groups.append([comb])
    return [_Table(group) for group in groups]


async def fetch(reads: Sequence[Read], log: ReadLog) -> None:
    """Fill in the data and CRC of each read."""
    tables = _tables(read for read in reads if isinstance(read, Comb))
    runs = [read for read in reads if isinstance(read, Run)]
    await _fetch_runs(runs + [run for table in tables for run in table.runs], log)
    for table in tables:
        table.cut()


async def _fetch_runs(runs: Sequence[Run], log: ReadLog) -> None:
    by_store: defaultdict[tuple[str, ...], list[_Request]] = defaultdict(list)
    for request in _coalesce(runs):
        location = request.file.location
        store = locations.split_url(location)[:2] if locations.is_url(location) else ()
        by_store[store].append(request)
    for requests in by_store.values():
        ranges = [ByteRange(r.file, r.start, r.stop - r.start) for r in requests]
        for request, data in zip(requests, await storage.read_ranges(ranges), strict=True):
            _distribute(request, data, log)


async def peek(contents: Sequence[Content], most_bytes: int) -> list[bytes]:
    """Read the start of each content, for a planner to look at. No CRC is checked."""

    async def peek_batch(first: int) -> list[bytes]:
        batch = contents[first : first + _SAMPLES_AT_ONCE]
        starts = [list(content.parts(0, min(content.size, most_bytes))) for content in batch]
        await fetch([r for parts in starts for part in parts for r in reads_of(part)], ReadLog())
        return [b"".join(value_of(part, set()) for part in parts) for parts in starts]

    batches = await map_bounded(peek_batch, range(0, len(contents), _SAMPLES_AT_ONCE), 2)
    return [sample for batch in batches for sample in batch]
