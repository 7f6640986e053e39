"""Reads the runs of many parts in few requests, and checksums each byte once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter

from zlib_ng.zlib_ng import crc32, crc32_combine

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import ByteRange, FileInfo, locations
from shardmill_workers.transfer.checksums import ReadLog
from shardmill_workers.transfer.content import (
    Content,
    EntryRead,
    GatherRead,
    Late,
    Notes,
    Part,
    Read,
    ScatterRead,
    reads_of,
    value_of,
)
from shardmill_workers.transfer.tables import gather_tables, scatter_tables

_REQUEST_BYTES = 8 * MIB
_SAMPLES_AT_ONCE = 256
_APART_AT_ONCE = 16
"""Each connection keeps a buffer of up to 400 kB."""


@dataclass(slots=True)
class _Request:
    file: FileInfo
    start: int
    stop: int
    runs: list[EntryRead]


def _touching(runs: Sequence[EntryRead]) -> list[_Request]:
    requests: list[_Request] = []
    request = None
    for run in sorted(runs, key=attrgetter("entry.number", "start")):
        file, start = run.entry.file, run.entry.offset + run.start
        stop = start + run.length
        if (
            request is not None
            and request.file is file
            and request.start <= start <= request.stop
            and stop - request.start <= _REQUEST_BYTES
        ):
            request.stop = max(request.stop, stop)
            request.runs.append(run)
        else:
            requests.append(request := _Request(file, start, stop, [run]))
    return requests


def _gaps_to_bridge(requests: Sequence[_Request]) -> set[int]:
    """The requests to join to the one before: the nearest first, until they waste a window."""
    gaps, allowance, file, most = [], 0, None, 0
    for index, (before, request) in enumerate(pairwise(requests), 1):
        if before.file is request.file and (gap := request.start - before.stop) > 0:
            if request.file is not file:
                traits = storage.traits((file := request.file).location)
                most, allowance = traits.gap_bytes, max(allowance, traits.window_bytes)
            if gap <= most:
                gaps.append((gap, index))
    return {index for gap, index in sorted(gaps) if (allowance := allowance - gap) >= 0}


def _coalesce(runs: Sequence[EntryRead]) -> list[_Request]:
    apart = _touching(runs)
    bridged = _gaps_to_bridge(apart)
    requests: list[_Request] = []
    for index, request in enumerate(apart):
        if index in bridged and request.stop - requests[-1].start <= _REQUEST_BYTES:
            requests[-1].stop = request.stop
            requests[-1].runs += request.runs
        else:
            requests.append(request)
    return requests


def _distribute(request: _Request, data: memoryview, log: ReadLog) -> None:
    if len(request.runs) == 1:  # as each of a transposed tile's thousands is
        (run,) = request.runs
        run.data, run.crc = data, crc32(data)
        log.add(run.entry, (run.start, run.length, run.crc))
        return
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


async def _resolve(reads: list[Late], log: ReadLog, notes: Notes) -> list[tuple[Late, list[Part]]]:
    sources = {read.source.key: read.source for read in reads}
    probes = {key: sources[key].probes() for key in sources if key not in log.opened}
    await _fetch_runs([run for runs in probes.values() for run in runs], log)
    for key, runs in probes.items():
        log.opened[key] = sources[key].open(runs, notes)
    contents = (log.opened[read.source.key][0] for read in reads)
    return [
        (read, list(content.parts(read.start, read.start + read.length)))
        for read, content in zip(reads, contents, strict=True)
    ]


async def fetch(reads: Sequence[Read], log: ReadLog, notes: Notes, *, apart: bool = False) -> None:
    """Fill in the data and CRC of each read. If `apart`, no read keeps another's bytes alive."""
    scattered = scatter_tables(read for read in reads if isinstance(read, ScatterRead))
    reads = [*reads, *(read for table in scattered for read in table.reads)]
    late = await _resolve([read for read in reads if isinstance(read, Late)], log, notes)
    reads += (read for _, parts in late for part in parts for read in reads_of(part))
    gathered = gather_tables(read for read in reads if isinstance(read, GatherRead))
    runs = [read for read in reads if isinstance(read, EntryRead)]
    await _fetch_runs(runs + [run for table in gathered for run in table.runs], log, apart)
    for read, parts in late:
        blocks = [value_of(part, notes) for part in parts]
        read.data = memoryview(blocks[0] if len(blocks) == 1 else b"".join(blocks))
        only = parts[0] if len(parts) == 1 else None
        read.crc = only.crc if isinstance(only, EntryRead) else crc32(read.data)
    for table in gathered:
        table.cut()
    for rows in scattered:
        rows.cut(notes)


async def _fetch_apart(request: _Request, log: ReadLog) -> None:
    data = await storage.read(request.file, request.start, request.stop - request.start)
    _distribute(request, data, log)
    for run in request.runs if len(request.runs) > 1 else ():
        run.data = memoryview(bytes(run.data))


async def _fetch_runs(runs: Sequence[EntryRead], log: ReadLog, apart: bool = False) -> None:
    if apart:
        await map_bounded(partial(_fetch_apart, log=log), _coalesce(runs), _APART_AT_ONCE)
        return
    by_store: defaultdict[tuple[str, ...], list[_Request]] = defaultdict(list)
    for location, alike in groupby(_coalesce(runs), key=attrgetter("file.location")):
        store = locations.split_url(location)[:2] if locations.is_url(location) else ()
        by_store[store] += alike
    for requests in by_store.values():
        ranges = [ByteRange(r.file, r.start, r.stop - r.start) for r in requests]
        for request, data in zip(requests, await storage.read_ranges(ranges), strict=True):
            _distribute(request, data, log)


async def peek(contents: Sequence[Content], most_bytes: int) -> list[bytes]:
    """Read the start of each content, for a planner to look at. No CRC is checked."""

    async def peek_some(first: int) -> list[bytes]:
        some = contents[first : first + _SAMPLES_AT_ONCE]
        starts = [list(content.parts(0, min(content.size, most_bytes))) for content in some]
        reads = [read for parts in starts for part in parts for read in reads_of(part)]
        await fetch(reads, ReadLog(), Notes())
        return [b"".join(value_of(part, Notes()) for part in parts) for parts in starts]

    found = await map_bounded(peek_some, range(0, len(contents), _SAMPLES_AT_ONCE), 2)
    return [sample for some in found for sample in some]
