"""JSON Lines and plain text, in UTF-8. Only LF, CRLF and CR end a line."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, groupby

from shardmill_workers.corpus.reading import records
from shardmill_workers.corpus.reading.bridge import SourceFile
from shardmill_workers.corpus.reading.records import (
    BadFileError,
    BadRecordError,
    Records,
    TextBatch,
)
from shardmill_workers.sizes import KIB, MIB

# msgspec is faster, but refuses the NaN that Python, which wrote most corpora, puts in them.
_first_value = json.JSONDecoder().raw_decode


def owned_blocks(source: SourceFile, start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that begin in this range: every line belongs to exactly one."""
    found_start, block = start == 0, b""
    for block in source.blocks(max(start - 1, 0), stop):
        yield block if found_start else block.partition(b"\n")[2]
        found_start = found_start or b"\n" in block
    step = 16 * KIB
    while found_start and not block.endswith(b"\n") and stop < source.file.size:
        block = b"".join(bytes(source.read(stop, step)).partition(b"\n")[:2])
        yield block
        stop, step = stop + step, min(2 * step, 4 * MIB)


def _split_lines(blocks: Iterable[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Yield about a block of whole lines at a time, with the number of the first.

    Each ends with LF, unless it is the last. One that is too long is cut just past the limit.
    """
    number, waiting, after_return = 1, bytearray(), False
    try:
        for raw in filter(None, blocks):
            block = raw.removeprefix(b"\n") if after_return else raw
            after_return = raw.endswith(b"\r")
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            lines = io.BytesIO(block).readlines()
            rest = lines.pop() if lines and not block.endswith(b"\n") else b""
            if lines:
                lines[0], waiting = b"".join([waiting, lines[0]]), bytearray()
                yield number, lines
                number += len(lines)
            waiting += rest if len(waiting) <= records.LARGEST_RECORD + 1 else b""
    except BadFileError as error:
        raise BadFileError(str(error), number) from None
    if waiting:
        yield number, [bytes(waiting)]


def numbered_lines(blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    return chain.from_iterable(enumerate(lines, first) for first, lines in _split_lines(blocks))


def _is_blank(text: str) -> bool:
    return not text or text.isspace() or text == "\x1a"  # DOS ends a file with that


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(records.broken_json(error, getattr(error, "colno", 1))) from None


def _plain_columns(lines: list[bytes], keys: Sequence[str]) -> list[records.Column] | None:
    """For a block with nothing unusual in it, which needs no check of each record."""
    columns: list[records.Column] = [[] for _ in keys]
    by_key = list(zip(keys, columns, strict=True))
    try:
        for line in map(bytes.decode, lines):
            if line != "\n":
                record, end = _first_value(line)
                if line[end:] != "\n":
                    return None
                for key, column in by_key:
                    column.append(record[key])
        for text in filterfalse(str.isascii, chain.from_iterable(columns)):
            text.encode()  # `isascii` fails for what is no text, and this for a lone surrogate
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return columns


def read_lines(
    blocks: Iterable[bytes], keys: Sequence[str], *, as_json: bool
) -> Iterator[TextBatch]:
    for first, lines in _split_lines(blocks):
        size = sum(map(len, lines))
        batch = TextBatch([[] for _ in keys], [], size, first + len(lines) - 1, long_line=first)
        if as_json and size <= records.LARGEST_RECORD and (columns := _plain_columns(lines, keys)):
            batch.columns, lines = columns, []
        for number, line in enumerate(lines, first):
            try:
                if not _is_blank(text := records.text_of(line).removesuffix("\n")):
                    batch.add(records.texts_of(_parse(text), keys) if as_json else [text])
            except BadRecordError as error:
                batch.reject(number, error)
        yield batch


def passages(blocks: Iterable[bytes], key: str, *, whole_file: bool) -> Records:
    """Paragraphs, which blank lines divide, or the whole file as one document."""
    is_gap = (lambda _: False) if whole_file else bytes.isspace
    for in_gap, lines in groupby(numbered_lines(blocks), lambda n: is_gap(n[1])):
        text, start, size = io.StringIO(newline=""), 0, 0
        try:
            for number, line in () if in_gap else lines:
                start, size = start or number, size + len(line)
                if size > records.LARGEST_RECORD:
                    number = start
                    raise BadRecordError(records.TOO_LARGE)
                text.write(records.text_of(line))
        except BadRecordError as error:
            yield number, error
        else:
            if not _is_blank(whole := text.getvalue()):
                yield start, {key: whole if whole_file else whole.removesuffix("\n")}
