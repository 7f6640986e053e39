"""Bad input names its file and line, and nothing is published."""

import bz2
import gzip
import json
import lzma
import re

import pytest

from shardmill_workers.corpus.reading import compression
from shardmill_workers.corpus.reading.compression import zstd
from shardmill_workers.corpus.reading.records import LARGEST_RECORD
from shardmill_workers.errors import ShardmillError, UsageError
from tests.corpus.samples import json_lines, read_texts, texts
from tests.corpus.test_reading import arrow, parquet

TEXTS = texts(90)
BAD_LINES = {
    "broken JSON": b'{"text": "open',
    "there is no key 'text' (found: 'content')": b'{"content": "x"}',
    "is a number, not text": b'{"text": 7}',
    "is null, not text": b'{"text": null}',
    "is a list, not text": b'{"text": ["a", 1]}',
    "not a JSON object": b'"text"',
    "lone surrogate (U+D83D)": rb'{"text": "cut \ud83d"}',
    "not valid UTF-8": b'{"text": "caf\xe9"}',
    "nested too deeply": b'{"text": ' + b"[" * 20_000,
}


def with_bad_line(line):
    """It is line 72, after a blank one."""
    return json_lines(TEXTS[:70]) + b"\n" + line + b"\n" + json_lines(TEXTS[70:])


def refusal(mill, *sources, **options):
    with pytest.raises(ShardmillError) as caught:
        mill.run(*sources, **options)
    assert not list(mill.folder.glob("out/*"))
    return str(caught.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("reason", BAD_LINES)
def test_a_bad_record_fails_or_is_skipped(mill, tiny_tasks, reason, pack):
    path = mill.file(pack(with_bad_line(BAD_LINES[reason])))
    message = refusal(mill, path)
    assert message.startswith(f"{path}, line 72: ")
    assert reason in message
    result = mill.run(path, skip_bad=True)
    assert read_texts(result["prefix"]) == TEXTS
    assert result["dropped"]["bad"] == 1
    assert message.startswith(result["dropped"]["examples"][0])


def test_a_bad_record_of_an_array_or_a_table_is_located(mill):
    records = [{"text": "a"}, {"text": "b"}, {"text": None}]
    array = json.dumps(records, indent=1).encode()
    assert ", line 8: the value of 'text' is null" in refusal(mill, mill.file(array))
    assert ", row 3: the value of 'text' is null" in refusal(mill, mill.file(parquet(records)))
    assert "no key 'body' (found: 'text')" in refusal(
        mill, mill.file(arrow(records)), json_keys=("body",)
    )


@pytest.mark.parametrize(
    "whole",
    [
        gzip.compress(json_lines(TEXTS)),
        zstd.compress(json_lines(TEXTS)),
        json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
        parquet([{"text": text} for text in TEXTS]),
        arrow([{"text": text} for text in TEXTS]),
    ],
    ids=["gzip", "zstd", "array", "parquet", "arrow"],
)
@pytest.mark.parametrize("missing", [1, 8, 700])
def test_a_cut_file_is_never_taken_for_a_whole_one(mill, whole, missing):
    good, cut = mill.file(["good"], "good.jsonl"), mill.file(whole[:-missing], "cut")
    assert refusal(mill, good, cut).startswith(str(cut))
    result = mill.run(good, cut, skip_bad=True)
    found = read_texts(result["prefix"])
    assert found == ["good", *TEXTS][: len(found)]
    assert result["dropped"]["unfinished_files"] == 1


def test_a_cut_archive_names_the_line_that_it_reached(mill):
    path = mill.file(gzip.compress(json_lines(TEXTS)) + gzip.compress(b'{"text": "x"}\n')[:12])
    assert refusal(mill, path).startswith(f"{path}, line 91: the gzip archive was cut short")


def altered(documents):
    """An archive whose JSON is sound, and whose first text only its checksum shows to be wrong."""
    return gzip.compress(json_lines(["right", *documents]), 0).replace(b"right", b"wrong", 1)


@pytest.mark.parametrize("count", [None, 3])
def test_no_document_is_taken_from_a_member_that_fails_its_checksum(mill, count):
    path = mill.file(gzip.compress(json_lines(["sound"])) + altered(texts(9000)), "a.gz")
    sources = path, mill.file(altered([]), "b.gz"), mill.file(["next", "last"], "c.jsonl")
    assert re.match(f"{path}.*: the gzip data is damaged", refusal(mill, path, count=count))
    result = mill.run(*sources, skip_bad=True, count=count)
    assert read_texts(result["prefix"]) == ["sound", "next", "last"]
    assert result["dropped"]["unfinished_files"] == 2
    assert result["dropped"]["examples"][0].startswith(f"{path}, line 2: the gzip data is damaged")


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd], ids=["gzip", "bzip2", "xz", "zstd"])
def test_a_later_member_that_is_damaged_from_its_first_byte_is_caught(mill, codec):
    first, second = (codec.compress(json_lines([text])) for text in ("first", "second"))
    assert "data is damaged" in refusal(mill, mill.file(first + b"?" + second[1:]))


def test_stopping_far_from_a_checksum_is_told(mill, monkeypatch):
    path = mill.file(gzip.compress(json_lines(texts(9000)), 1))
    assert mill.run(path, count=3)["warnings"] == []
    monkeypatch.setattr(compression, "_MOST_BYTES_TO_A_CHECKSUM", 1000)
    (warning,) = mill.run(path, count=3)["warnings"]
    assert re.search(f"before the checksum .* {path}", warning)


def test_log_lines_before_the_records_are_bad_records_and_no_array(mill):
    path = mill.file(b"[INFO] start\n[INFO] go\n" + json_lines(TEXTS), "a.jsonl")
    assert mill.texts(path, skip_bad=True) == TEXTS


def test_a_record_past_the_limit_is_refused(mill):
    huge = b'{"text": "' + b"a" * LARGEST_RECORD + b'"}'
    path = mill.file(zstd.compress(with_bad_line(huge)))
    assert "line 72: the record is larger than the limit of 64 MiB" in refusal(mill, path)
    assert mill.texts(path, skip_bad=True) == TEXTS


@pytest.mark.parametrize(
    "content",
    [b"", b"\n \n", b"[]", gzip.compress(b""), b'{"text": ""}\n'],
    # Named, since gzip's header holds the time and parallel test workers must agree on each id.
    ids=["empty", "blank lines", "empty array", "empty gzip", "empty text"],
)
def test_reading_no_document_is_an_error(mill, content):
    assert "no document" in refusal(mill, mill.file(content))


def test_skipping_every_record_is_an_error_that_says_why(mill):
    message = refusal(mill, mill.file([{"body": "x"}]), skip_bad=True)
    assert re.search("no document .* there is no key 'text'", message)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.zip", b"PK\x03\x04....", "zip archive"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", b"id,body\n1,hello\n", "it is named .parquet"),
        ("crawl.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: response\r\n", mtime=0), "WARC"),
        ("page", b"<!DOCTYPE html>\n<html>\n<p>A mill.</p>\n</html>", "HTML or XML"),
        ("wiki_00", b'<doc id="1">\nA mill.\n</doc>\n', "HTML or XML"),
        ("v1.txt", b"https://example.org/part-0.jsonl\n", "list of URLs"),
        ("a.txt", "A mill.\n".encode("utf-32"), "--encoding"),
        ("a.txt", "\u043c\u0435\u043b\u044c \u0438 ".encode("utf-16-le") * 9, "--encoding"),
        ("a.txt", b"caf\xe9\n", "--encoding"),
        ("a.txt", b"A mill.\n" * 9000 + bytes(99), "line 9001: it is full of NUL"),
        ("a.dat", b"\x01\x02\x03\x04\x00\x00", "NUL bytes"),
        ("a.dat", b'[1, "one"]\n[2, "two"]\n', "lists or Python dicts"),
        ("a.dat", b"{'text': 'one'}\n{'text': 'two'}\n", "lists or Python dicts"),
        ("a.jsonl.1", b"one\n", "broken JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_file_are_not_tokenized_as_text(mill, name, content, reason):
    assert reason in refusal(mill, mill.file(content, name))


def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(mill):
    prefix = mill.folder / "data[1]"
    old = mill.run(mill.file(["old"]), destination=prefix)["prefix"]
    assert "--overwrite" in refusal(mill, mill.file(["new"]), destination=prefix)
    refusal(mill, mill.file(b"{broken"), destination=prefix, overwrite=True)
    assert read_texts(old) == ["old"]
    assert "both a source" in refusal(mill, f"{old}.bin", destination=prefix, overwrite=True)
    assert mill.texts(mill.file(["new"]), destination=prefix, overwrite=True) == ["new"]


@pytest.mark.parametrize(
    "options",
    [
        {"count": 0},
        {"seed": -1},
        {"keep_newlines": True},
        {"eod_id": 1},
        {"json_keys": ("../text",)},
        {"json_keys": ("text", "text")},
        {"shard_size": "large"},
        {"destination": "folder/"},
        {"tokenizer": None},
        {"encoding": "hex"},
        {"holdout": "valid=0.6,test=0.4"},
        {"holdout": "../a=0.1"},
    ],
    ids=str,
)
def test_a_wrong_request_is_refused_before_any_work(mill, options):
    with pytest.raises(UsageError) as caught:
        mill.request("absent.jsonl", **options)
    assert caught.value.field in options


def test_text_and_json_are_not_silently_taken_for_each_other(mill):
    fields = mill.file(b"body: a\n", "fields")
    assert "it is plain text" in refusal(mill, fields, json_keys="body")
    quoted = mill.file(b'["Hello" he said]\nand left\n', "story.txt")
    assert "pass --input-format text" in refusal(mill, quoted)
    assert mill.texts(quoted, input_format="text") == ['["Hello" he said]', "and left"]
    indented = mill.file(b'{"text": "a\n {"text": "b"}\n {"text": "c"}\n')
    assert mill.texts(indented, skip_bad=True) == ["b", "c"]
