"""CSV and its kin. The row that names the keys is the header, and it tells the separator."""

import codecs
import csv
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any, NamedTuple

from shardmill_workers.corpus.reading import records
from shardmill_workers.corpus.reading.lines import numbered_lines
from shardmill_workers.corpus.reading.records import BadFileError, BadRecordError, ReadOptions

_MOST_TITLE_LINES = 50
_FOLDINGS: tuple[Callable[[str], str], ...] = (str, str.lower)
_ONE_COLUMN = "\x1f"
_SPANNING = (
    "quotes join lines that each look like a row; pass --input-format unquoted-tsv if the quotes "
    "are text, or else csv"
)


class Header(NamedTuple):
    line: int
    names: list[str]
    columns: list[int]
    dialect: dict[str, Any]

    @property
    def is_clear(self) -> bool:
        """Whether it is no line of prose or code. A spreadsheet saves tables as .txt too."""
        is_placed = self.line == 1 or self.dialect["delimiter"] == "\t"
        return is_placed and sum(map(bool, self.names)) > 1 and not self.dialect["skipinitialspace"]


def find_header(head: bytes, options: ReadOptions) -> Header | None:
    """A name may have other capitals than its key, and space around it."""
    lines = head.removeprefix(codecs.BOM_UTF8).splitlines()[:_MOST_TITLE_LINES]
    quoting = csv.QUOTE_NONE if options.input_format == "unquoted-tsv" else csv.QUOTE_MINIMAL
    for (number, line), mark, fold in product(enumerate(lines, 1), "\t,;|", _FOLDINGS):
        text = line.decode(errors="replace")
        dialect: dict[str, Any] = {"delimiter": mark, "quoting": quoting}
        dialect["skipinitialspace"] = text.count(f"{mark} ") == text.count(mark) > 0
        names = next(csv.reader([text], **dialect), [])
        folded, keys = [fold(name.strip()) for name in names], list(map(fold, options.keys))
        if all(folded.count(key) == 1 for key in keys):
            above = next(csv.reader([lines[number - 2].decode(errors="replace")], **dialect), [])
            if number > 1 and 1 < sum(map(bool, names)) <= sum(map(bool, above)):
                return None  # no title has that many cells: this is a row that says "text"
            dialect["delimiter"] = mark if len(names) > 1 else _ONE_COLUMN
            return Header(number, names, list(map(folded.index, keys)), dialect)
    return None


def _spans_rows(row: list[str]) -> bool:
    """Whether each of its lines would be a row of the same build, were its quotes text."""
    lines = (line.split("\t") for line in "\t".join(row).split("\n"))
    builds = {tuple((bool(field), field.isdigit()) for field in fields) for fields in lines}
    return len(builds) == 1 and len(builds.pop()) == len(row) > 1


def delimited_records(
    head: bytes, blocks: Iterator[bytes], options: ReadOptions
) -> records.Records:
    if (header := find_header(head, options)) is None:
        first = head.strip().splitlines()[0].decode(errors="replace")[:80]
        raise BadFileError(
            f"no header names {' and '.join(map(repr, options.keys))} once (the table starts with "
            f"{first!r}); see --json-keys, or pass --input-format text to take whole lines",
            line=0,
        )
    line, held, cause = header.line + 1, 0, ""

    def lines() -> Iterator[str]:
        nonlocal held, cause
        for _, data in islice(numbered_lines(blocks), header.line, None):
            if (held := held + len(data)) > records.LARGEST_RECORD:
                raise BadFileError(f"{records.TOO_LARGE}, or close its quotes", line)
            try:
                yield records.text_of(data)
            except BadRecordError as error:
                cause = str(error)
                yield data.decode(errors="replace")

    csv.field_size_limit(max(csv.field_size_limit(), records.LARGEST_RECORD))
    reader = csv.reader(lines(), strict=True, **header.dialect)
    may_be_unquoted = options.input_format == "auto" and header.dialect["delimiter"] == "\t"
    width = max(at for at, name in enumerate(header.names, 1) if name.strip())
    try:
        for row in reader:
            if len(row) < width or any(row[len(header.names) :]):
                cause = cause or f"the row has {len(row)} fields, and the header {width}"
            if may_be_unquoted and reader.line_num > line - header.line and _spans_rows(row):
                raise BadFileError(_SPANNING, line)
            if "".join(row).strip(" \t\x1a") and row != header.names:  # files may have been joined
                texts = zip(options.keys, (row[at] for at in header.columns), strict=True)
                yield line, BadRecordError(cause) if cause else dict(texts)
            line, held, cause = header.line + reader.line_num + 1, 0, ""
    except csv.Error as error:
        reason = f"broken quotes ({error}); if they are text, pass --input-format unquoted-tsv"
        raise BadFileError(reason, line) from None
