"""JSON Lines and plain text. Only LF, CRLF and CR end a line."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES, Source
from shardmill_workers.corpus.reading.records import (
    LARGEST_RECORD,
    NOT_UTF8,
    TOO_LARGE,
    BadFileError,
    BadRecordError,
    Batch,
    texts_of,
)
from shardmill_workers.sizes import KIB, MIB

_decode_json = msgspec.json.Decoder().decode


class Lines(NamedTuple):
    first: int
    """The number of the first line, from 1."""
    lines: list[bytes] | None
    """Each may still have its ending. None stands for one line that is too long."""
    size: int


def owned_blocks(source: Source, start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that begin in this range: every line belongs to exactly one."""
    found_start, block = start == 0, b""
    for block in source.blocks(max(start - 1, 0), stop):
        if not found_start:
            _, newline, rest = block.partition(b"\n")
            found_start = bool(newline)
            yield rest
        else:
            yield block
    step = 16 * KIB
    while found_start and not block.endswith(b"\n") and stop < source.file.size:
        block = b"".join(bytes(source.read(stop, step)).partition(b"\n")[:2])
        yield block
        stop, step = stop + step, min(2 * step, 4 * MIB)


def _with_newlines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Turn CRLF and CR into LF."""
    after_return = False
    for block in filter(None, blocks):
        rest = block.removeprefix(b"\n") if after_return else block
        after_return = block.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def split_lines(blocks: Iterable[bytes]) -> Iterator[Lines]:
    """Yield whole lines, about a block at a time, each with its LF unless it is the last."""
    number, too_long = 1, False
    waiting = bytearray()
    try:
        for block in _with_newlines(blocks):
            end = block.find(b"\n")
            if not too_long and len(waiting) + (len(block) if end < 0 else end) > LARGEST_RECORD:
                yield Lines(number, None, len(waiting))
                number, too_long = number + 1, True
                waiting.clear()
            if too_long:
                block, too_long = (b"", True) if end < 0 else (block[end + 1 :], False)
            lines = io.BytesIO(block).readlines()
            rest = lines.pop() if lines and not block.endswith(b"\n") else b""
            if lines:
                size = len(waiting) + len(block) - len(rest)
                lines[0] = b"".join([waiting, lines[0]])
                waiting.clear()
                yield Lines(number, lines, size)
                number += len(lines)
            waiting += rest
    except BadFileError as error:
        raise BadFileError(str(error), number) from None
    if waiting:
        yield Lines(number, [bytes(waiting)], len(waiting))


def _text_of(line: bytes) -> str:
    # Files joined with `cat` have a byte order mark at the start of later lines too.
    try:
        return line.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UTF8) from None


def _is_blank(text: str) -> bool:
    return not text or text.isspace() or text == "\x1a"  # DOS ends a file with that


def _parse(text: str) -> object:
    """Python's own parser decides: it wrote most corpora, NaN and all."""
    try:
        return json.loads(text.removesuffix("\n"))
    except json.JSONDecodeError as error:
        raise BadRecordError(describe_json_error(error.msg, error.colno)) from None
    except (ValueError, RecursionError):
        raise BadRecordError("the JSON is nested too deeply, or has a huge number") from None


def describe_json_error(message: str, column: int) -> str:
    return f"broken JSON ({message.removesuffix(' at').lower()} at column {column:,})"


def _plain_columns(lines: list[bytes], keys: Sequence[str]) -> list[list[str]] | None:
    """The quick way, for a block with nothing unusual in it."""
    try:
        records = [_decode_json(line) for line in lines if line != b"\n"]
        columns = [[record[key] for record in records] for key in keys]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return columns if all(set(map(type, column)) <= {str} for column in columns) else None


def read_json_lines(blocks: Iterable[bytes], keys: Sequence[str]) -> Iterator[Batch]:
    for first, lines, size in split_lines(blocks):
        batch = Batch.empty(keys)
        batch.size, batch.last_line = size, first + len(lines or [b""]) - 1
        if lines is None:
            batch.reject(first, TOO_LARGE)
        elif columns := _plain_columns(lines, keys):
            batch.columns = columns
        else:
            for number, line in enumerate(lines, first):
                try:
                    if not _is_blank(text := _text_of(line)):
                        batch.add(texts_of(_parse(text), keys))
                except BadRecordError as error:
                    batch.reject(number, error)
        yield batch


def read_text_lines(blocks: Iterable[bytes]) -> Iterator[Batch]:
    for first, lines, size in split_lines(blocks):
        batch = Batch([[]], size=size, last_line=first + len(lines or [b""]) - 1)
        if lines is None:
            batch.reject(first, TOO_LARGE)
        for number, line in enumerate(lines or (), first):
            try:
                if not _is_blank(text := _text_of(line)):
                    batch.columns[0].append(text.removesuffix("\n"))
            except BadRecordError as error:
                batch.reject(number, error)
        yield batch


class _Passage:
    """Lines that make one document, or the first reason why they do not."""

    def __init__(self, line: int) -> None:
        self.line, self._size = line, 0
        self._text = io.StringIO(newline="")
        self.fault: str | None = None

    def add(self, number: int, line: bytes | None) -> None:
        if self.fault:
            return
        try:
            if line is None or (size := self._size + len(line)) > LARGEST_RECORD:
                number = self.line
                raise BadRecordError(TOO_LARGE)
            self._size = size
            self._text.write(_text_of(line))
        except BadRecordError as error:
            self.line, self.fault = number, str(error)

    def text(self) -> str:
        return self._text.getvalue()


def read_passages(blocks: Iterable[bytes], *, whole_file: bool) -> Iterator[Batch]:
    """Read paragraphs, which blank lines divide, or the whole file as one document."""
    batch, passage = Batch([[]]), None

    def finish(ended: _Passage | None) -> None:
        if ended and not ended.fault and not _is_blank(text := ended.text()):
            batch.add([text if whole_file else text.removesuffix("\n")])

    try:
        for first, lines, size in split_lines(blocks):
            for number, line in enumerate(lines or [None], first):
                if not whole_file and line is not None and not line.strip():
                    finish(passage)
                    passage = None
                elif not (passage := passage or _Passage(number)).fault:
                    passage.add(number, line)
                    if passage.fault:
                        batch.reject(passage.line, passage.fault)
            batch.size += size
            if batch.size >= BLOCK_BYTES:
                yield batch
                batch = Batch([[]])
    except BadFileError:
        yield batch
        raise
    finish(passage)
    yield batch
