"""JSON that is not one record a line: a list, perhaps under one key, or records that span lines.

Python's own parser takes a value at a time. `ijson` alters text that has a lone surrogate.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from shardmill_workers.corpus.reading import records
from shardmill_workers.corpus.reading.records import BadFileError, BadRecordError, Records
from shardmill_workers.sizes import MIB

_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]|\Z")
_LOOK_AHEAD = 16  # longer than any literal or escape that the end of a block can cut
_SMALL_OBJECT = 4 * MIB
_decode = json.JSONDecoder().raw_decode


class _Cursor:
    """A place in a stream of text, of which only the part from that place on is kept."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._text, self._at, self._ended, self._failure = "", 0, False, ""
        self.line, self.offset, self._line_start = 1, 0, 0

    def _read_more(self) -> None:
        """Double what is kept, so that parsing a long record again and again stays linear."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        try:
            while wanted >= 0:
                parts.append(next(self._blocks))
                wanted -= len(parts[-1])
        except (StopIteration, BadFileError) as error:
            self._ended, self._failure = True, str(error)
        self._text, self._at = "".join(parts), 0

    def _move(self, to: int) -> None:
        self.offset += to - self._at
        if (newline := self._text.rfind("\n", self._at, to)) >= 0:
            self.line += self._text.count("\n", self._at, to)
            self._line_start = self.offset - (to - newline) + 1
        self._at = to

    def broken(self, error: object) -> BadFileError:
        reason = records.broken_json(error, self.offset - self._line_start + 1)
        return BadFileError(self._failure or reason, self.line)

    def peek(self) -> str:
        """The next character other than white space; nothing at the end."""
        while found := _NOT_SPACE.search(self._text, self._at):
            self._move(found.start())
            if found[0] or (self._ended and not self._failure):
                return found[0]
            if self._ended:
                break
            self._read_more()
        raise self.broken("")

    def take(self, characters: str) -> str:
        if not (found := self.peek()) or found not in characters:
            expected = " or ".join(map(repr, characters))
            raise self.broken(f"expecting {expected}" if found else "the file ends")
        self._move(self._at + 1)
        return found

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each item of a list or an object, for the caller to take it."""
        self.take(opening)
        more = self.peek() != closing or not self.take(closing)
        while more:
            yield
            more = self.take(f",{closing}") == ","

    def parse(self, limit: int) -> tuple[object, int] | None:
        """The next value and its end, without moving; or None if it is longer than the limit."""
        while True:
            sure_until = len(self._text) + (1 if self._ended else -_LOOK_AHEAD)
            try:
                if (parsed := _decode(self._text, self._at))[1] < sure_until:
                    return parsed
            except json.JSONDecodeError as error:
                if self._ended or not (error.pos >= sure_until or "Unterminated" in error.msg):
                    self._move(error.pos)
                    raise self.broken(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.broken(error) from None
            if sure_until - self._at > limit:
                return None
            self._read_more()

    def value(self) -> tuple[int, object]:
        self.peek()
        if (parsed := self.parse(records.LARGEST_RECORD)) is None:
            raise BadFileError(records.TOO_LARGE, line=self.line)
        line = self.line
        self._move(parsed[1])
        return line, parsed[0]


def _listed(cursor: _Cursor) -> Records:
    return (cursor.value() for _ in cursor.items("[", "]"))


def _as_records(values: Records, keys: Sequence[str]) -> Records:
    return ((line, {keys[0]: v} if isinstance(v, str) else v) for line, v in values)


def _first_object(cursor: _Cursor, keys: Sequence[str]) -> Records:
    """An object without the key may be a wrapper, with the records as one of its lists."""
    line, start, rest, wrapped = cursor.line, cursor.offset, dict[object, object](), []
    for _ in cursor.items("{", "}"):
        name = str(cursor.value()[1])
        cursor.take(":")
        if cursor.peek() != "[":
            rest[name] = cursor.value()[1]
            continue
        values = _listed(cursor)
        first = list(islice(values, 1))
        is_text = any(isinstance(v, str) for _, v in first) and not rest
        holds_records = (
            name == "data" or is_text or any(records.has_key(v, keys[0]) for _, v in first)
        )
        if holds_records and keys[0].partition(".")[0] not in (*rest, name):
            wrapped.append(name)
            yield from _as_records(chain(first, values), keys) if len(wrapped) == 1 else ()
            if len(wrapped) > 1 or (is_text and name != "data" and cursor.peek() == ","):
                break
            start = cursor.offset
        else:
            kept = (v for _, v in chain(first, values))
            rest[name] = [v for v in kept if cursor.offset - start <= records.LARGEST_RECORD]
    else:
        if not wrapped:
            is_large = cursor.offset - start > records.LARGEST_RECORD
            yield line, BadRecordError(records.TOO_LARGE) if is_large else rest
        if not wrapped or not (cursor.peek() or records.has_key(rest, keys[0])):
            return
    raise BadFileError(
        f"{records.missing_key(keys[0], [*wrapped, *map(str, rest)])}. Records may lie under "
        "one key of a file's only object, but this has more that may be data",
        line=0,
    )


def json_records(blocks: Iterator[bytes], keys: Sequence[str]) -> Records:
    cursor = _Cursor(blocks)
    if cursor.peek() == "{":
        small = cursor.parse(_SMALL_OBJECT)
        if small is None or not records.has_key(small[0], keys[0]):
            yield from _first_object(cursor, keys)
    while character := cursor.peek():
        yield from _as_records(_listed(cursor), keys) if character == "[" else [cursor.value()]
