"""JSON that is not one record a line: an array of records, or records that span lines."""

import codecs
import json
import re
from collections.abc import Iterator

from shardmill_workers.corpus.reading.lines import describe_json_error
from shardmill_workers.corpus.reading.records import (
    LARGEST_RECORD,
    NOT_UTF8,
    TOO_LARGE,
    BadFileError,
    BadRecordError,
)

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_LOOK_AHEAD = 16  # longer than any literal or escape that the end of a block can cut
_decode = json.JSONDecoder().raw_decode


def _has_undecoded(text: str) -> bool:
    try:
        text.isascii() or text.encode()  # many times quicker than searching
    except UnicodeEncodeError:
        return True
    return False


class _Cursor:
    """A place in a stream of text, of which only the part from that place on is kept."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text, self._at = "", 0
        self._ended = self._has_undecoded = False
        self._failure: BadFileError | None = None
        self.line, self._column = 1, 1

    def _read_more(self) -> None:
        """Double what is kept, so that parsing a long record again and again stays linear."""
        parts = [self._text[self._at :]]
        wanted, self._ended = len(parts[0]), True
        try:
            for block in self._blocks:
                parts.append(self._decoder.decode(block))
                if (wanted := wanted - len(parts[-1])) < 0:
                    self._ended = False
                    break
            else:
                parts.append(self._decoder.decode(b"", final=True))
        except BadFileError as error:
            self._failure = error
        self._text, self._at = "".join(parts), 0
        self._has_undecoded = _has_undecoded(self._text)

    def _move(self, to: int) -> None:
        if newlines := self._text.count("\n", self._at, to):
            self.line += newlines
            self._column = to - self._text.rindex("\n", self._at, to)
        else:
            self._column += to - self._at
        self._at = to

    def broken(self, message: str) -> BadFileError:
        reason = self._failure or describe_json_error(message, self._column)
        return BadFileError(str(reason), self.line)

    def peek(self) -> str:
        """The next character other than white space; nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text):
                return self._text[self._at]
            if self._ended:
                if self._failure:
                    raise self.broken("")
                return ""
            self._read_more()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move(self._at + 1)
        return found

    def _parse(self) -> tuple[object, int] | None:
        """The next value and its end, or None if that takes more text."""
        sure_until = len(self._text) + (1 if self._ended else -_LOOK_AHEAD)
        try:
            value, end = _decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.pos >= sure_until or error.msg.startswith("Unterminated")
            if is_cut and not self._ended:
                return None
            self._move(error.pos)
            raise self.broken(error.msg) from None
        except (ValueError, RecursionError):
            raise self.broken("too deep a nesting or too long a number") from None
        return (value, end) if end < sure_until else None

    def record(self) -> tuple[int, object]:
        self.peek()
        line = self.line
        while (parsed := self._parse()) is None:
            if len(self._text) - self._at > LARGEST_RECORD + _LOOK_AHEAD:
                raise BadFileError(TOO_LARGE, line)
            self._read_more()
        value, end = parsed
        if end - self._at > LARGEST_RECORD:
            value = BadRecordError(TOO_LARGE)
        elif self._has_undecoded and _UNDECODED.search(self._text, self._at, end):
            value = BadRecordError(NOT_UTF8)
        self._move(end)
        return line, value


def json_records(blocks: Iterator[bytes]) -> Iterator[tuple[int, object]]:
    """Yield each record with the line on which it starts."""
    cursor = _Cursor(blocks)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.record()
        elif not cursor.take("]"):
            yield cursor.record()
            while cursor.take(","):
                yield cursor.record()
            if not cursor.take("]"):
                raise cursor.broken("expecting ',' or ']'" if cursor.peek() else "the file ends")
