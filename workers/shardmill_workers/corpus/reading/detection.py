"""Tells a file's format from its first bytes. A name only ever rules plain text out."""

import codecs
import json
import re
from typing import Literal

from shardmill_workers.corpus.reading.records import BadFileError
from shardmill_workers.storage import locations

Format = Literal["jsonl", "json", "text", "parquet", "arrow"]

_COMPRESSED = r"(\.(gz|gzip|zst|zstd|bz2|xz))*"
_JSON_NAME = re.compile(rf"\.(json|jsonl|ndjson|jsonlines){_COMPRESSED}(\.[0-9]+)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(rf"\.(parquet|pq|arrow|feather|csv|tsv){_COMPRESSED}$", re.IGNORECASE)
_JSON_START = re.compile(rb'(\[\s*)?\{\s*["}]|\[\s*"|\[\s*\]\s*$')
_OBJECT_LINE = re.compile(rb'\{ ?"')
_ARRAY_START = re.compile(rb'\[\s*([]{"]|$)')
_LITERAL_LINE = re.compile(rb"\{'[^']*': .*\}$")
_REFUSED = {
    rb"PK\x03\x04": "it is a zip archive; unpack it first",
    rb"(?s).{257}ustar(\x0000|  \x00)": "it is a tar archive; unpack it first",
    rb"%PDF-[0-9]": "it is a PDF file, not text",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
}


def is_named_json(location: str) -> bool:
    return _JSON_NAME.search(locations.name(location)) is not None


def table_format(head: bytes) -> Format | None:
    if re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", head):
        return "parquet"
    return "arrow" if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


def refuse_foreign(head: bytes) -> None:
    """`head` is the start of the file after decompression."""
    if table := table_format(head):
        raise BadFileError(f"it is a compressed {table} file; decompress it first", line=0)
    for magic, reason in _REFUSED.items():
        if re.match(magic, head):
            raise BadFileError(reason, line=0)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_structured(line: bytes) -> bool:
    return bool(_LITERAL_LINE.match(line)) or (line.startswith(b"[") and _is_json(line))


def _json_layout(lines: list[bytes]) -> Format:
    """Whether values span lines. A bad first record must not change the answer."""
    if not lines:
        return "jsonl"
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


def text_format(head: bytes, location: str, wanted: str) -> Format:
    """`head` is the start of the file in UTF-8, and `wanted` the request's `input_format`."""
    if wanted == "text":
        return "text"
    head = head.removeprefix(codecs.BOM_UTF8).strip()
    lines = [line.rstrip() for line in head.splitlines() if line.strip()]
    name = locations.name(location)
    if (
        wanted == "json"
        or is_named_json(location)
        or _JSON_START.match(head)
        or 2 * sum(bool(_OBJECT_LINE.match(line)) for line in lines) >= max(len(lines), 1)
    ):
        return _json_layout(lines)
    if b"\0" in head:
        raise BadFileError(
            "it has NUL bytes, and is neither JSON, Parquet nor Arrow; "
            "if it is UTF-16, save it with a BOM or as UTF-8; "
            "if it is UTF-8 text all the same, pass --input-format text",
            line=0,
        )
    if head and (match := _TABLE_NAME.search(name)):
        raise BadFileError(
            f"it is named .{match[1]}, and is neither JSON, Parquet nor Arrow; convert it, "
            "or pass --input-format text to take each whole line as a document",
            line=0,
        )
    if 2 * sum(map(_is_structured, lines)) > len(lines):
        raise BadFileError(
            "its lines are lists or Python dicts, not JSON objects; convert it, "
            "or pass --input-format text to take each whole line as a document",
            line=0,
        )
    return "text"
