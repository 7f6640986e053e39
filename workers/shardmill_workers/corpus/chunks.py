"""A chunk is a counted run of good documents that one task can read quickly, in any phase.

It is a range of plain lines in a source, or else a spool: the documents of other files, which the
scan has unpacked into compressed frames in the scratch folder.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from shardmill_workers.corpus.reading.bridge import Bridge, SourceFile
from shardmill_workers.corpus.reading.compression import Unpacker, zstd
from shardmill_workers.corpus.reading.pieces import Piece, open_piece
from shardmill_workers.corpus.reading.records import Column, ReadOptions, TextBatch
from shardmill_workers.sizes import MIB

LONG_RECORD = 4 * MIB
"""From this size on, tokenizing a record may take more memory than all else."""

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Chunk:
    piece: Piece
    """Without a format, it is a spool."""
    documents: int
    size: int
    """The bytes of its text."""
    long_records: tuple[str, ...] = ()
    """Where each lies, for messages."""


def pack_frame(columns: list[Column], level: int) -> tuple[list[bytes], int]:
    """Return a frame of a spool, and the size of its text."""
    plain = msgspec.msgpack.encode(columns)
    setting = zstd.CompressionParameter
    packed = zstd.compress(
        plain, options={setting.compression_level: level, setting.checksum_flag: 1}
    )
    return [_LENGTH.pack(len(packed)), packed], len(plain)


def read_spool(source: SourceFile) -> Iterator[TextBatch]:
    """A spool is no larger than a task, and one record."""
    rest = source.read(0, source.file.size)
    while len(rest) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        plain, rest = zstd.decompress(rest[_LENGTH.size : end]), rest[end:]
        yield TextBatch(msgspec.msgpack.decode(plain), size=len(plain))


def read_chunk(chunk: Chunk, options: ReadOptions, bridge: Bridge) -> Iterator[TextBatch]:
    """The scan has dealt with the batches' bad records. They can hold more than the chunk."""
    piece, source = chunk.piece, SourceFile(chunk.piece.file, bridge)
    if piece.is_lines:
        return open_piece(piece, source, options, Unpacker())[1]
    return read_spool(source)
