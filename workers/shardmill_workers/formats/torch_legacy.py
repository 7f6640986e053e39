"""torch's older format: five pickles, then each storage after its element count. No CRCs."""

import io
from typing import Any

from shardmill_workers.formats import pickle_reader
from shardmill_workers.formats.pickle_reader import PickleCutShortError, read_pickle
from shardmill_workers.formats.torch_pickle import Storage, read_tree
from shardmill_workers.formats.zip_reader import ReadSpans, ZipEntry
from shardmill_workers.sizes import KIB

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_BYTES = 8


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start[:32]


def _parse(stream: io.BytesIO, origin: str) -> tuple[Any, dict[str, Storage], list[str]]:
    _magic, _version, system = (read_pickle(stream, origin) for _ in range(3))
    if not system["little_endian"]:
        raise ValueError("it is big-endian, which is not supported")
    return *read_tree(stream, origin), read_pickle(stream, origin)


async def read_legacy(
    size: int, read: ReadSpans, origin: str
) -> tuple[Any, dict[str, Storage], dict[str, ZipEntry]]:
    """Return what was saved, its storages, and where the data of each is."""
    length = 16 * KIB
    while True:  # nothing says where the pickles end
        stream = io.BytesIO((await read([(0, min(length, size))]))[0])
        try:
            tree, storages, keys = _parse(stream, origin)
            break
        except PickleCutShortError:
            if length >= size:
                raise
            if length >= pickle_reader.MOST_BYTES:
                raise pickle_reader.too_large(origin) from None
            length *= 4
    entries, position = {}, stream.tell()
    for key in keys:
        data_size = storages[key].size if key in storages else 0
        entries[key] = ZipEntry(key, position + _COUNT_BYTES, data_size, 0)
        position += _COUNT_BYTES + data_size
    if position != size:
        raise ValueError(f"it has {size:,} bytes instead of {position:,}, so it may be cut short")
    return tree, storages, entries
