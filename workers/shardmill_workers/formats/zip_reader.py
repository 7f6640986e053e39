"""Finds the entries of a torch zip from its directory, without reading their data."""

import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from shardmill_workers.errors import DamagedFileError, NotReadyError, UnsupportedError
from shardmill_workers.formats import zip_records as records
from shardmill_workers.sizes import KIB, MIB

MOST_ENTRIES = 1_000_000
_MOST_DIRECTORY_BYTES = 256 * MIB
TAIL_BYTES = 4 * KIB
"""Holds the end records, and the whole directory of a file with few entries."""
_MOST_PADDING = 128

ReadSpans = Callable[[Sequence[tuple[int, int]]], Awaitable[list[memoryview]]]
"""Reads (offset, length) pairs of the archive."""


class ZipEntry(NamedTuple):
    name: str
    offset: int
    size: int
    crc: int


class _Record(NamedTuple):
    header: int
    name: bytes
    size: int
    crc: int
    flags: int


def _find_directory(tail: bytes, tail_offset: int) -> tuple[int, int, int]:
    """Return the directory's number of entries, size and offset."""
    position = tail.rfind(records.END_MAGIC, 0, len(tail) - records.END.size + 4)
    if position < 0:
        raise EOFError("it is cut short: the zip directory at its end is missing")
    count, size, offset = records.END.unpack_from(tail, position)[4:7]
    locator = position - records.LOCATOR.size
    if locator >= 0 and tail.startswith(records.LOCATOR_MAGIC, locator):
        position = records.LOCATOR.unpack_from(tail, locator)[2] - tail_offset
        if not 0 <= position < locator or not tail.startswith(records.END64_MAGIC, position):
            raise ValueError("its zip directory is not where it says")
        count, size, offset = records.END64.unpack_from(tail, position)[7:10]
    if offset + size != tail_offset + position:
        raise ValueError("its zip directory is not where it says")
    if count > MOST_ENTRIES or size > _MOST_DIRECTORY_BYTES:
        raise ValueError(f"it has more than {MOST_ENTRIES:,} entries")
    return count, size, offset


def _widen(extra: memoryview, fields: list[int]) -> list[int]:
    """Replace the fields that did not fit 32 bits with their zip64 values."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == records.ZIP64_EXTRA:
            wide = iter(struct.unpack_from(f"<{length // 8}Q", extra, 4))
            return [next(wide, field) if field == records.WIDE else field for field in fields]
        extra = extra[4 + length :]
    return fields


def _parse_directory(directory: memoryview, count: int, origin: str) -> list[_Record]:
    found, position = [], 0
    for _ in range(count):
        fields = records.CENTRAL.unpack_from(directory, position)
        magic, _, _, flags, method, _, _, crc, stored, size, named, extra, comment = fields[:13]
        if magic != records.CENTRAL_MAGIC:
            raise ValueError("its zip directory is garbled")
        name_end = position + records.CENTRAL.size + named
        header = fields[16]
        if extra:
            size, stored, header = _widen(directory[name_end:][:extra], [size, stored, header])
        if method or flags & records.ENCRYPTED:
            raise UnsupportedError(
                f"{origin} is a compressed or encrypted zip, which torch.save never writes; "
                "load it with torch and save it again"
            )
        if stored != size:
            raise ValueError("its zip directory is garbled")
        found.append(
            _Record(header, bytes(directory[name_end - named : name_end]), size, crc, flags)
        )
        position = name_end + extra + comment
    return sorted(found)


def _data_offset(record: _Record, header: memoryview) -> int:
    fields = records.LOCAL.unpack_from(header)
    if fields[0] != records.LOCAL_MAGIC or fields[9] != len(record.name):
        raise ValueError(f"the header of its entry {record.name!r} is garbled")
    return record.header + records.LOCAL.size + int(fields[9] + fields[10])


def _aligned_offset(record: _Record, end: int) -> int | None:
    """Where torch's writer put the data: aligned, and followed only by its descriptor."""
    earliest = record.header + records.LOCAL.size + len(record.name)
    for descriptor in (16, 24) if record.flags & records.HAS_DESCRIPTOR else (0,):
        offset = end - descriptor - record.size
        if offset % records.ALIGNMENT == 0 and 0 <= offset - earliest < _MOST_PADDING:
            return offset
    return None


async def _locate(
    found: list[_Record], directory: int, read: ReadSpans, read_headers: bool
) -> list[ZipEntry]:
    ends = [record.header for record in found[1:]] + [directory]
    if any(r.header + records.LOCAL.size > end for r, end in zip(found, ends, strict=True)):
        raise ValueError("its entries overlap")
    # Torch's layout spares a request for each entry's header. Its first header shows it.
    (first,) = await read([(found[0].header, min(ends[0] - found[0].header, KIB))])
    is_torch_layout = not read_headers and records.PADDING_EXTRA in bytes(
        first[records.LOCAL.size + len(found[0].name) :][:2]
    )
    offsets = [
        _aligned_offset(record, end) if is_torch_layout else None
        for record, end in zip(found, ends, strict=True)
    ]
    unknown = [r for r, offset in zip(found, offsets, strict=True) if offset is None]
    headers = iter(await read([(record.header, records.LOCAL.size) for record in unknown]))
    entries = []
    for record, known, end in zip(found, offsets, ends, strict=True):
        offset = _data_offset(record, next(headers)) if known is None else known
        if offset + record.size > end:
            raise ValueError("its entries overlap")
        name = record.name.decode(errors="replace")
        entries.append(ZipEntry(name, offset, record.size, record.crc))
    return entries


async def read_entries(
    size: int, read: ReadSpans, origin: str, *, read_headers: bool = False
) -> list[ZipEntry]:
    """List the entries in the order of their data. `read_headers` checks each one's header."""
    tail_offset = max(0, size - TAIL_BYTES)
    (tail,) = await read([(tail_offset, size - tail_offset)])
    try:
        count, length, offset = _find_directory(bytes(tail), tail_offset)
        if offset >= tail_offset:
            directory = tail[offset - tail_offset :][:length]
        else:
            (directory,) = await read([(offset, length)])
        found = _parse_directory(directory, count, origin)
        return await _locate(found, offset, read, read_headers) if found else []
    except EOFError as error:
        raise NotReadyError(f"{origin} is damaged: {error}; copy or save it again") from None
    except (ValueError, struct.error) as error:
        cause = error if isinstance(error, ValueError) else "its zip directory is garbled"
        raise DamagedFileError(f"{origin} is damaged: {cause}; copy or save it again") from None
