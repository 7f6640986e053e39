"""What every reader yields, and how text is taken from a record."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES
from shardmill_workers.sizes import MIB

LARGEST_RECORD = 64 * MIB
TOO_LARGE = f"the record is larger than the limit of {LARGEST_RECORD // MIB} MiB; split it"
NOT_UTF8 = "the text is not valid UTF-8 or UTF-16; save the file as UTF-8"

_MISSING = object()
_MOST_KEYS_SHOWN = 8
_RECORD_OVERHEAD = 16
_KINDS = {type(None): "null", bool: "a boolean", int: "a number", float: "a number"}
_KINDS |= {str: "a string", list: "a list", dict: "an object", bytes: "binary data"}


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


class BadRecord(NamedTuple):
    line: int
    """From 1, in what the reader was given. A table has rows instead; 0 is the whole file."""
    reason: str
    documents_before: int
    """The good records before it in its batch."""


@dataclass
class Batch:
    columns: list[list[str]]
    """For each key, the text of each good record."""
    bad: list[BadRecord] = field(default_factory=list)
    size: int = 0
    """About the bytes that it was read from."""
    last_line: int = 0

    @classmethod
    def empty(cls, keys: Sequence[str]) -> "Batch":
        return cls([[] for _ in keys])

    @property
    def documents(self) -> int:
        return len(self.columns[0])

    def add(self, texts: Sequence[str]) -> None:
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


def missing_key(key: str, present: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name, _ in zip(present, range(_MOST_KEYS_SHOWN), strict=False)]
    return f"there is no key {key!r} (found: {', '.join(shown) or 'none'}); see --json-keys"


def _kind(value: object) -> str:
    return _KINDS.get(type(value)) or f"a {type(value).__name__}"


def texts_of(record: object, keys: Sequence[str]) -> list[str]:
    if not isinstance(record, dict):
        raise BadRecordError(f"the record is {_kind(record)}, not a JSON object")
    texts = [look_up(record, key) for key in keys]
    for key, text in zip(keys, texts, strict=True):
        if text is _MISSING:
            raise BadRecordError(missing_key(key, record))
        if not isinstance(text, str):
            raise BadRecordError(f"the value of {key!r} is {_kind(text)}, not text")
        if len(text) > LARGEST_RECORD:
            raise BadRecordError(TOO_LARGE)
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            raise BadRecordError(
                f"the value of {key!r} has a lone surrogate (U+{ord(text[error.start]):04X}) "
                f"at character {error.start + 1:,}, which is not text"
            ) from None
    return texts


def batches_of(records: Iterable[tuple[int, object]], keys: Sequence[str]) -> Iterator[Batch]:
    """Gather lines and their records; a `BadRecordError` may stand for a record."""
    batch = Batch.empty(keys)
    try:
        for line, record in records:
            try:
                if isinstance(record, BadRecordError):
                    raise record
                texts = texts_of(record, keys)
                batch.add(texts)
                batch.size += sum(map(len, texts))
            except BadRecordError as error:
                batch.reject(line, error)
            batch.size += _RECORD_OVERHEAD
            batch.last_line = line
            if batch.size >= BLOCK_BYTES:
                yield batch
                batch = Batch.empty(keys)
    except BadFileError:
        if batch.size:
            yield batch
        raise
    if batch.size:
        yield batch
