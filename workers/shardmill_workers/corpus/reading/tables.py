"""Parquet and Arrow files. Imported only when one turns up, as pyarrow is slow to load."""

import io
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill_workers.corpus.reading import records
from shardmill_workers.corpus.reading.bridge import SourceFile
from shardmill_workers.corpus.reading.records import BadFileError, BadRecordError, Records
from shardmill_workers.sizes import MIB

_MOST_ROWS_AT_ONCE = 512
_BATCH_BYTES = 8 * MIB
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _File(io.RawIOBase):
    def __init__(self, source: SourceFile) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._source.file.size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self._position, min(len(buffer), 16 * MIB))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


def _parquet_file(source: SourceFile, **options: Any) -> pq.ParquetFile:
    options |= {"buffer_size": 4 * MIB, "pre_buffer": False, "page_checksum_verification": True}
    return pq.ParquetFile(io.BufferedReader(_File(source), 1), **options)


def _columns(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    columns = [key if key in names else key.partition(".")[0] for key in keys]
    for key, column in zip(keys, columns, strict=True):
        if column not in names:
            raise BadFileError(records.missing_key(key, names), line=0)
    return list(dict.fromkeys(columns))


def _records(batch: pa.RecordBatch) -> list[object]:
    try:
        return list(batch.to_pylist(maps_as_pydicts="strict"))
    except (ValueError, KeyError, OverflowError) as error:
        if len(batch) > 1:
            return [record for at in range(len(batch)) for record in _records(batch.slice(at, 1))]
        reason = records.NOT_UTF8 if isinstance(error, UnicodeError) else "a value cannot be read"
        return [BadRecordError(reason)]


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS_AT_ONCE, rows * _BATCH_BYTES // max(size, 1)))


def _longest_value(source: SourceFile, file: pq.ParquetFile, group: int, path: str) -> int:
    """Of a column's dictionary, all of which comes with the first row."""
    coded = _parquet_file(source, metadata=file.metadata, read_dictionary=[path])
    values = next(coded.iter_batches(1, [group], [path], use_threads=False)).column(0)
    while not pa.types.is_dictionary(values.type) and values.type.num_fields:
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    entries = values.dictionary if pa.types.is_dictionary(values.type) else values
    return int(pc.max(pc.binary_length(entries)).as_py() or 0)


def _expanded_size(source: SourceFile, file: pq.ParquetFile, group: int, columns: list[str]) -> int:
    """A bound on a row group's bytes: a page can repeat a long value in a few bits."""
    size, chunks = 0, file.metadata.row_group(group)
    for chunk in map(chunks.column, range(chunks.num_columns)):
        if not any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            continue
        stored = chunk.total_uncompressed_size
        if stored > max(4 * records.LARGEST_RECORD, 1000 * chunk.total_compressed_size):
            raise BadFileError(f"row group {group} expands over 1,000 times; write smaller ones", 0)
        size += stored
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            size += chunk.num_values * stored
        elif chunk.physical_type == "BYTE_ARRAY" and "DICTIONARY" in str(chunk.encodings):
            longest = _longest_value(source, file, group, chunk.path_in_schema)
            if chunk.num_values * longest > 4 * records.LARGEST_RECORD * chunks.num_rows:
                raise BadFileError(f"a row of group {group} may be larger than the limit", 0)
            size += chunk.num_values * longest
    return size


def _parquet_rows(start: int, stop: int, source: SourceFile, keys: Sequence[str]) -> Records:
    """A range takes the row groups whose share of the rows begins in its share of the bytes."""
    file = _parquet_file(source)
    try:
        columns = _columns(file.schema_arrow.names, keys)
    except BadFileError:
        if start:  # the first range speaks for the file
            return
        raise
    first, total = 0, file.metadata.num_rows
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if group.num_rows and start * total <= first * source.file.size < stop * total:
            size = _expanded_size(source, file, number, columns)
            rows, row = _rows_at_once(group.num_rows, size), first + 1
            for batch in file.iter_batches(rows, [number], columns, use_threads=False):
                yield from enumerate(_records(batch), row)
                row += len(batch)
            if row != first + group.num_rows + 1:
                raise pa.ArrowInvalid(f"row group {number} has the wrong number of rows")
        first += group.num_rows


def _arrow_rows(source: SourceFile, keys: Sequence[str]) -> Records:
    stream = io.BufferedReader(_File(source), MIB)
    is_stream = bytes(source.read(0, 6)) != b"ARROW1"
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_stream:
        batches = reader = pa.ipc.open_stream(stream, options=options)
    else:
        reader = pa.ipc.open_file(stream, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    columns, row = _columns(reader.schema.names, keys), 1
    for whole in batches:
        batch = whole.select(columns)
        batch.validate(full=True)  # there is no checksum, and pyarrow would follow a bad offset
        can_repeat = re.search("dictionary<|_view|run_end", str(batch.schema.types))
        step = 1 if can_repeat else _rows_at_once(len(batch), batch.nbytes)
        for at in range(0, len(batch), step):
            yield from enumerate(_records(batch.slice(at, step)), row + at)
        row += len(batch)
    # Cut between two batches, or joined to another, a stream reads without an error.
    last = bytes(source.read(max(source.file.size - 8, 0), 8))
    if is_stream and (last != _END_OF_STREAM or stream.tell() != source.file.size):
        raise pa.ArrowInvalid("it does not end with the end of its stream")


def table_records(
    source: SourceFile, kind: str, keys: Sequence[str], start: int, stop: int
) -> Records:
    """Yield each row's number and record."""
    read, row = _arrow_rows if kind == "arrow" else partial(_parquet_rows, start, stop), 0
    try:
        for row, record in read(source, keys):
            yield row, record
    except (pa.ArrowException, OSError, UnicodeError) as error:
        detail = repr(str(error).partition("\n")[0][:200])
        raise BadFileError(
            f"the {kind} file is damaged or was cut short ({detail}); copy it again",
            line=row + 1 if row else 0,
        ) from None
