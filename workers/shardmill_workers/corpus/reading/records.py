"""What every reader yields, and how text is taken from a record."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES
from shardmill_workers.sizes import MIB

LARGEST_RECORD = 64 * MIB
TOO_LARGE = f"the record is larger than the limit of {LARGEST_RECORD // MIB} MiB; split it"
NOT_UTF8 = "the text is not valid UTF-8, or not in the encoding given; name its own with --encoding"
FULL_OF_NULS = "it is full of NUL bytes; if it is text, name its --encoding (utf-16-le, utf-32)"

Column = list[Any]
"""For each document, its text, or the list of its sentences."""
Records = Iterator[tuple[int, object]]
"""Each with the line on which it starts. A `BadRecordError` may stand for one."""

_MISSING = object()
_MOST_KEYS_SHOWN = 8
_BEYOND_THE_PARSER = "nested too deeply, or a huge number,"
_OTHER = "of another type"
_RECORD_OVERHEAD = 16
_KINDS = {type(None): "null", bool: "a boolean", int: "a number", float: "a number"}
_KINDS |= {str: "a string", list: "a list", dict: "an object"}


class BadRecordError(Exception):
    """One record cannot be used. The reader knows where it is."""


class BadFileError(Exception):
    """Nothing more can be read of this file."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass(frozen=True)
class ReadOptions:
    keys: tuple[str, ...]
    input_format: str
    text_unit: str
    encoding: str = "utf-8"


class BadRecord(NamedTuple):
    line: int
    """From 1, in what the reader was given. A table has rows instead; 0 is the whole file."""
    reason: str
    documents_before: int
    """The good records before it in its batch."""


@dataclass
class TextBatch:
    columns: list[Column]
    """For each key, the good records."""
    bad: list[BadRecord] = field(default_factory=list)
    size: int = 0
    """About the bytes that it was read from."""
    last_line: int = 0
    long_line: int = 0
    """Where a record starts that is larger than a block, if it has one."""

    @property
    def documents(self) -> int:
        return len(self.columns[0])

    def add(self, texts: Column) -> None:
        for column, text in zip(self.columns, texts, strict=True):
            column.append(text)

    def reject(self, line: int, reason: object) -> None:
        self.bad.append(BadRecord(line, str(reason), self.documents))


def look_up(value: Any, key: str) -> Any:
    """Follow dots through objects and lists; a name that itself has dots comes first."""
    while True:
        name, dot, rest = key.partition(".")
        if isinstance(value, dict):
            if key in value:
                return value[key]
            value = value.get(name, _MISSING)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return _MISSING
        if not dot:
            return value
        key = rest


def has_key(record: object, key: str) -> bool:
    return look_up(record, key) is not _MISSING


def broken_json(error: object, column: int) -> str:
    message = error if isinstance(error, str) else getattr(error, "msg", _BEYOND_THE_PARSER)
    return f"broken JSON ({message.removesuffix(' at').lower()} at column {column:,})"


def missing_key(key: str, present: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name, _ in zip(present, range(_MOST_KEYS_SHOWN), strict=False)]
    return f"there is no key {key!r} (found: {', '.join(shown) or 'none'}); see --json-keys"


def text_of(data: bytes) -> str:
    if len(data) > LARGEST_RECORD + 1:
        raise BadRecordError(TOO_LARGE)
    if b"\0" in data and 3 * data.count(0) > len(data) + 3:
        raise BadRecordError(FULL_OF_NULS)
    try:  # files joined with `cat` have a byte order mark at the start of later lines too
        return data.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UTF8) from None


def _checked(text: object, key: str) -> str:
    text = text_of(text) if isinstance(text, bytes) else text
    if not isinstance(text, str):
        raise BadRecordError(f"the value of {key!r} is {_KINDS.get(type(text), _OTHER)}, not text")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise BadRecordError(
            NOT_UTF8  # what `surrogateescape` makes of a wrong byte
            if 0xDC80 <= code <= 0xDCFF
            else f"the value of {key!r} has a lone surrogate (U+{code:04X}) "
            f"at character {error.start + 1:,}, which is not text"
        ) from None
    return text


def length_of(text: str | list[str]) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text)) + len(text)


def texts_of(record: object, keys: Sequence[str]) -> Column:
    if not isinstance(record, dict):
        raise BadRecordError(f"the record is {_KINDS[type(record)]}, not a JSON object")
    texts: Column = []
    for key in keys:
        if (value := look_up(record, key)) is _MISSING:
            raise BadRecordError(missing_key(key, record))
        is_list = isinstance(value, list) and all(isinstance(v, str | bytes) for v in value)
        texts.append([_checked(v, key) for v in value] if is_list else _checked(value, key))
        if length_of(texts[-1]) > LARGEST_RECORD:
            raise BadRecordError(TOO_LARGE)
    return texts


def batches_of(records: Records, keys: Sequence[str]) -> Iterator[TextBatch]:
    batch = TextBatch([[] for _ in keys])
    try:
        for line, record in records:
            try:
                if isinstance(record, BadRecordError):
                    raise record
                batch.add(texts := texts_of(record, keys))
                batch.size += sum(map(length_of, texts))
            except BadRecordError as error:
                batch.reject(line, error)
            batch.size += _RECORD_OVERHEAD
            batch.last_line = batch.long_line = line
            if batch.size >= BLOCK_BYTES:
                yield batch
                batch = TextBatch([[] for _ in keys])
    except BadFileError:
        yield batch
        raise
    yield batch
