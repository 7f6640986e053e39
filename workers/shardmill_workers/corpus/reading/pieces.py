"""A piece is a file, or a byte range of one that can be read by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardmill_workers.corpus.reading import decoding, detection, lines
from shardmill_workers.corpus.reading.bridge import Source
from shardmill_workers.corpus.reading.detection import Format
from shardmill_workers.corpus.reading.json_values import json_records
from shardmill_workers.corpus.reading.records import BadFileError, Batch, ReadOptions, batches_of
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


def _allows_text(options: ReadOptions) -> bool:
    """Whoever names a key expects records, unless they say that it is text."""
    return options.keys == ("text",) or (len(options.keys) == 1 and options.input_format == "text")


def divisible_format(head: bytes, location: str, options: ReadOptions) -> Format | None:
    """The format of a file that starts so, if ranges of it can be read by themselves."""
    if table := detection.table_format(head):
        return "parquet" if table == "parquet" else None
    has_only_returns = b"\r" in head[:-1] and b"\n" not in head
    if decoding.compression_of(head) or not decoding.is_utf8(head) or has_only_returns:
        return None
    try:
        detection.refuse_foreign(head)
        found = detection.text_format(head, location, options.input_format)
    except BadFileError:
        return None  # reading it reports that
    is_text_lines = found == "text" and options.text_unit == "line" and _allows_text(options)
    return found if found == "jsonl" or is_text_lines else None


def open_piece(
    piece: Piece, source: Source, options: ReadOptions, unpacker: decoding.Unpacker
) -> tuple[Format, Iterator[Batch]]:
    """Both this call and the iterator can raise `BadFileError`."""
    found, keys = piece.format, options.keys
    found = found or detection.table_format(bytes(source.read(0, 8)))
    if found in ("parquet", "arrow"):
        from shardmill_workers.corpus.reading.tables import table_records

        return found, batches_of(table_records(source, found, keys, piece.start, piece.stop), keys)
    if found:
        blocks = lines.owned_blocks(source, piece.start, piece.stop)
    else:
        head, blocks = unpacker.unpacked(source.blocks(piece.start, piece.stop))
        detection.refuse_foreign(head)
        head, blocks = decoding.as_utf8(head, blocks)
        found = detection.text_format(head, piece.file.location, options.input_format)
        if found == "text" and not _allows_text(options) and head.strip():
            raise BadFileError("it is plain text, not JSON, so it has no --json-keys", line=0)
    if found == "json":
        return found, batches_of(json_records(blocks), keys)
    if found == "jsonl" or len(keys) > 1:
        return found, lines.read_json_lines(blocks, keys)
    if options.text_unit == "line":
        return found, lines.read_text_lines(blocks)
    return found, lines.read_passages(blocks, whole_file=options.text_unit == "file")
