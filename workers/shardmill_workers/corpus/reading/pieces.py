"""A piece is a file, or a byte range of one that can be read by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardmill_workers.corpus.reading import delimited, detection, lines
from shardmill_workers.corpus.reading.bridge import SourceFile
from shardmill_workers.corpus.reading.compression import Unpacker, compression_of, peek
from shardmill_workers.corpus.reading.detection import Format
from shardmill_workers.corpus.reading.json_values import json_records
from shardmill_workers.corpus.reading.records import (
    BadFileError,
    ReadOptions,
    TextBatch,
    batches_of,
)
from shardmill_workers.formats.text import as_utf8, is_utf8
from shardmill_workers.storage import FileInfo


@dataclass(frozen=True)
class Piece:
    file: FileInfo
    start: int
    stop: int
    format: Format | None = None
    """None for a whole file, whose format is found as it is read."""

    @property
    def is_lines(self) -> bool:
        """Whether it is a range of plain lines, which costs little to read a second time."""
        return self.format in ("jsonl", "text")


def divisible_format(head: bytes, location: str, options: ReadOptions) -> Format | None:
    """The format of a file that starts so, if ranges of it can be read by themselves."""
    if table := detection.table_format(head):
        return "parquet" if table == "parquet" else None
    has_only_returns = b"\r" in head[:-1] and b"\n" not in head
    if compression_of(head) or not is_utf8(head, options.encoding) or has_only_returns:
        return None
    try:
        found = detection.text_format(head, location, options)
    except BadFileError:
        return None  # reading it reports that
    return found if found == "jsonl" or (found, options.text_unit) == ("text", "line") else None


def open_piece(
    piece: Piece, source: SourceFile, options: ReadOptions, unpacker: Unpacker
) -> tuple[Format, Iterator[TextBatch]]:
    """Both this call and the iterator can raise `BadFileError`."""
    found, keys = piece.format or detection.table_format(bytes(source.read(0, 8))), options.keys
    if found in ("parquet", "arrow"):
        from shardmill_workers.corpus.reading.tables import table_records

        return found, batches_of(table_records(source, found, keys, piece.start, piece.stop), keys)
    if found:
        blocks = lines.owned_blocks(source, piece.start, piece.stop)
        return found, lines.read_lines(blocks, keys, as_json=found == "jsonl")
    head, blocks = unpacker.unpacked(source.blocks(piece.start, piece.stop))
    if not is_utf8(head, options.encoding):
        head, blocks = peek(as_utf8(blocks, options.encoding))
    found = detection.text_format(head, piece.file.location, options)
    if found == "json":
        return found, batches_of(json_records(blocks, keys), keys)
    if found == "csv":
        return found, batches_of(delimited.delimited_records(head, blocks, options), keys)
    if found == "jsonl" or options.text_unit == "line":
        return found, lines.read_lines(blocks, keys, as_json=found == "jsonl")
    whole_file = options.text_unit == "file"
    return found, batches_of(lines.passages(blocks, keys[0], whole_file=whole_file), keys)
