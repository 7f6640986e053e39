"""Tells a file's format from its first bytes. A name only ever rules plain text out."""

import codecs
import json
import re
from typing import Literal

from shardmill_workers.corpus.reading.delimited import find_header
from shardmill_workers.corpus.reading.records import FULL_OF_NULS, BadFileError, ReadOptions
from shardmill_workers.formats.text import is_full_of_nuls
from shardmill_workers.storage import locations

Format = Literal["jsonl", "json", "csv", "text", "parquet", "arrow"]

_COMPRESSED = r"(\.(gz|gzip|zst|zstd|bz2|xz))*"
_JSON_NAME = re.compile(rf"\.(json|jsonl|ndjson|jsonlines){_COMPRESSED}(\.[0-9]+)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(rf"\.(parquet|pq|arrow|feather){_COMPRESSED}$", re.IGNORECASE)
_CSV_NAME = re.compile(rf"\.([ctp]sv|tab){_COMPRESSED}$", re.IGNORECASE)
_JSON_START = re.compile(rb'(\[\s*)?\{\s*["}]|\[\s*"|\[\s*\]\s*$')
_OBJECT_LINE = re.compile(rb'\{ ?"')
_ARRAY_START = re.compile(rb'\[\s*([]{"]|$)')
_LITERAL_LINE = re.compile(rb"\{'[^']*': .*\}$")
_URL_LINE = re.compile(rb"(https?|ftp|s3|gs|hf)://\S+$")
_MARKUP = re.compile(rb'(?is)<(\?xml|!doctype|!--|html|[\w:]+ [\w:]+=")|<(\w\w+)>.*</\2>')
_REFUSED = {
    rb"PK\x03\x04": "it is a zip archive or a workbook; unpack it, or save it as CSV",
    rb"(?s).{257}ustar(\x0000|  \x00)": "it is a tar archive; unpack it first",
    rb"%PDF-[0-9]": "it is a PDF file, not text",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
}


def is_named_json(location: str) -> bool:
    return _JSON_NAME.search(locations.name(location)) is not None


def is_named_records(location: str) -> bool:
    return any(p.search(locations.name(location)) for p in (_JSON_NAME, _TABLE_NAME, _CSV_NAME))


def table_format(head: bytes) -> Format | None:
    if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", head):
        return "parquet"
    return "arrow" if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_layout(lines: list[bytes], key: str) -> Format:
    """Whether values span lines. A bad first record must not change the answer."""
    before_key = lines[0].partition(b'"%b"' % key.encode())[0]
    may_wrap = len(lines) == 1 and re.match(rb"\{.*:\s*\[", before_key)
    if may_wrap or re.fullmatch(rb"\{(.*:\s*\[)?", lines[0]):
        return "json"
    objects_follow = any(_OBJECT_LINE.match(line) for line in lines[1:])
    if lines[0].startswith(b"["):
        second_is_element = len(lines) < 2 or not _is_json(lines[1]) or b"]" in lines[-1][-1:]
        is_array = second_is_element or any(line.startswith(b",") for line in lines)
        is_array = is_array and bool(_ARRAY_START.match(lines[0]))
        return "json" if is_array or not objects_follow else "jsonl"
    spans_lines = lines[0].startswith(b"{") and len(lines) > 1 and not _is_json(lines[0])
    whole = lines[1:-1] or lines[1:]  # the last may be cut
    objects_follow |= all(line.lstrip().startswith(b"{") and _is_json(line) for line in whole)
    return "json" if spans_lines and not objects_follow else "jsonl"


def _why_not_text(head: bytes, lines: list[bytes], name: str) -> str | None:
    if match := _TABLE_NAME.search(name):
        return f"it is named .{match[1]}, and is neither JSON, Parquet nor Arrow; convert it"
    if head.startswith(b"WARC/"):
        return "it is a WARC archive, with headers and markup; extract its text"
    if _MARKUP.match(head) or re.search(rf"(?i)\.(html?|xml){_COMPRESSED}$", name):
        return "it is HTML or XML; extract the text from its markup"
    literals = (
        _LITERAL_LINE.match(line) or (line[:1] == b"[" and _is_json(line)) for line in lines
    )
    if 2 * sum(map(bool, literals)) > len(lines):
        return "its lines are lists or Python dicts, not JSON objects; convert it"
    if all(map(_URL_LINE.match, lines[:100])):
        return "it is a list of URLs, not of documents; leave it out"
    return None


def text_format(head: bytes, location: str, options: ReadOptions) -> Format:
    """`head` is the start of the file after decompression, in UTF-8."""
    if table := table_format(head):
        raise BadFileError(f"it is a compressed {table} file; decompress it first", line=0)
    if foreign := next((why for magic, why in _REFUSED.items() if re.match(magic, head)), None):
        raise BadFileError(foreign, line=0)
    wanted, name = options.input_format, locations.name(location)
    if is_full_of_nuls(head.decode("latin-1")):
        raise BadFileError(FULL_OF_NULS, line=0)
    head = head.removeprefix(codecs.BOM_UTF8).strip()
    lines = [line.rstrip() for line in head.splitlines() if line.strip()]
    if not lines:
        return "text" if len(options.keys) == 1 and not is_named_json(name) else "jsonl"
    if wanted in ("csv", "unquoted-tsv"):
        return "csv"
    if wanted != "text" and (
        wanted == "json"
        or is_named_json(name)
        or _JSON_START.match(head)
        or 2 * sum(bool(_OBJECT_LINE.match(line)) for line in lines) >= len(lines)
    ):
        return _json_layout(lines, options.keys[0])
    if wanted == "auto":
        if _CSV_NAME.search(name) or ((header := find_header(head, options)) and header.is_clear):
            return "csv"
        if reason := _why_not_text(head, lines, name):
            raise BadFileError(f"{reason}, or pass --input-format text to take it as it is", line=0)
    if options.keys != ("text",) and (len(options.keys) > 1 or wanted != "text"):
        raise BadFileError("it is plain text, not JSON, so it has no --json-keys", line=0)
    return "text"
