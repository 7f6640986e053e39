"""Lays out a torch zip before its tensors have been read."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from shardmill_workers.formats import zip_records as records

_VERSION = 45  # zip64
_DATE = 0x21  # 1980-01-01, so that equal input gives equal bytes
_CRC_IN_CENTRAL = 16


class Patch(NamedTuple):
    """Bytes that hold the CRCs of earlier segments of a file."""

    template: bytes
    slots: tuple[tuple[int, int], ...]
    """For each CRC: its position in the template, and how many segments back its data is."""

    @property
    def size(self) -> int:
        return len(self.template)

    @property
    def reach(self) -> int:
        """How many segments back the first one lies whose CRC it holds."""
        return max((back for _, back in self.slots), default=0)

    def filled(self, crcs: Sequence[int]) -> bytes:
        data = bytearray(self.template)
        for (position, _), crc in zip(self.slots, crcs, strict=True):
            struct.pack_into("<I", data, position, crc)
        return bytes(data)


def _zip64_extra(*values: int) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", records.ZIP64_EXTRA, 8 * len(values), *values)


def _local_header(name: bytes, position: int, size: int, crc: int | None) -> bytes:
    extra = _zip64_extra(0, 0) if size >= records.WIDE else b""
    padding = -(position + records.LOCAL.size + len(name) + len(extra) + 4) % records.ALIGNMENT
    extra += records.PADDING_EXTRA + struct.pack("<H", padding) + bytes(padding)
    flags, stated = (records.HAS_DESCRIPTOR, 0) if crc is None else (0, size)
    if size >= records.WIDE:
        stated = records.WIDE
    fields = (_VERSION, flags, 0, 0, _DATE, crc or 0, stated, stated, len(name), len(extra))
    return records.LOCAL.pack(records.LOCAL_MAGIC, *fields) + name + extra


def _central_record(name: bytes, position: int, size: int, crc: int | None) -> bytes:
    wide = [value for value in (size, size, position) if value >= records.WIDE]
    extra = _zip64_extra(*wide) if wide else b""
    flags, narrow = records.HAS_DESCRIPTOR if crc is None else 0, min(size, records.WIDE)
    fields = (_VERSION, _VERSION, flags, 0, 0, _DATE, crc or 0, narrow, narrow)
    place = (len(name), len(extra), 0, 0, 0, 0, min(position, records.WIDE))
    return records.CENTRAL.pack(records.CENTRAL_MAGIC, *fields, *place) + name + extra


def _descriptor(size: int) -> Patch:
    sizes = struct.pack("<2Q" if size >= records.WIDE else "<2I", size, size)
    return Patch(records.DESCRIPTOR_MAGIC + bytes(4) + sizes, ((4, 1),))


def _end_records(count: int, size: int, offset: int) -> bytes:
    wide = (records.END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, offset)
    few = min(count, 0xFFFF)
    narrow = (0, 0, few, few, min(size, records.WIDE), min(offset, records.WIDE), 0)
    return (
        records.END64.pack(records.END64_MAGIC, *wide)
        + records.LOCATOR.pack(records.LOCATOR_MAGIC, 0, offset + size, 1)
        + records.END.pack(records.END_MAGIC, *narrow)
    )


def lay_out(pickled: bytes, storage_sizes: Sequence[int]) -> list[bytes | Patch | int]:
    """Return a torch file's segments in order. A number stands for the data of that storage."""
    known = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    known |= {f"data/{key}": b"" for key, size in enumerate(storage_sizes) if not size}
    start, directory = bytearray(), bytearray()
    for entry, data in known.items():
        name, position, crc = f"archive/{entry}".encode(), len(start), crc32(data)
        start += _local_header(name, position, len(data), crc) + data
        directory += _central_record(name, position, len(data), crc)

    segments: list[bytes | Patch | int] = [bytes(start)]
    position, pending = len(start), []
    for key, size in enumerate(storage_sizes):
        if size:
            name = f"archive/data/{key}".encode()
            header, descriptor = _local_header(name, position, size, None), _descriptor(size)
            pending.append((len(directory) + _CRC_IN_CENTRAL, len(segments) + 1))
            directory += _central_record(name, position, size, None)
            segments += [header, key, descriptor]
            position += len(header) + size + descriptor.size
    directory += _end_records(len(known) + len(pending), len(directory), position)
    slots = tuple((slot, len(segments) - data) for slot, data in pending)
    return [*segments, Patch(bytes(directory), slots)]
