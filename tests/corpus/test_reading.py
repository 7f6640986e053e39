"""Every format, saved in any way, gives the same documents."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill_workers.corpus import sizing
from shardmill_workers.corpus.reading.compression import Unpacker, zstd
from shardmill_workers.corpus.reading.lines import read_lines
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import json_lines, read_texts, texts

TEXTS = [*texts(60), "a\u2028b\u2029c\x85d\x0be\x0c", "\ufeffmark", "x\r\ny", "long " * 900]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = json_lines(RECORDS)
THIRDS = [LINES[:1000], LINES[1000:3001], LINES[3001:]]


def parquet(records, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue()


def arrow(records, new=pa.ipc.new_stream):
    buffer, table = io.BytesIO(), pa.Table.from_pylist(records)
    with new(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=9)
    return buffer.getvalue()


FILES = {
    "plain.jsonl": LINES,
    "escaped.jsonl": "".join(f"{json.dumps(record)}\n" for record in RECORDS).encode(),
    "bom.jsonl": codecs.BOM_UTF8 + LINES,
    "crlf.jsonl": LINES.replace(b"\n", b"\r\n"),
    "cr.jsonl": LINES.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + LINES.replace(b"\n", b"\n \t\n\n"),
    "no-final-newline.jsonl": LINES[:-1],
    "utf-16.jsonl": LINES.decode().replace("\n", "\r\n").encode("utf-16"),
    "nan.jsonl": LINES.replace(b'{"id"', b'{"score": NaN, "id"'),
    "UPPER.JSONL.GZ": gzip.compress(LINES),
    "members.jsonl.gz": b"".join(map(gzip.compress, THIRDS)),
    "frames.jsonl.zst": b"".join(map(zstd.compress, THIRDS)),
    "corpus.jsonl.bz2": bz2.compress(LINES),
    "corpus.jsonl.xz": lzma.compress(LINES),
    "not-compressed.jsonl.gz": LINES,
    "compressed.jsonl": gzip.compress(LINES),
    "lines.json": LINES,
    "lines.txt": LINES,
    "lines.parquet": LINES,
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "array.json.gz": gzip.compress(json.dumps(RECORDS, indent=1).encode("utf-16")),
    "pretty.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "groups.parquet": parquet(RECORDS, row_group_size=7),
    "parquet.json": parquet(RECORDS),
    "stream.arrow": arrow(RECORDS),
    "file.feather": arrow(RECORDS, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_documents_however_it_was_saved(mill, request, name):
    path = mill.file(FILES[name], name)
    assert mill.texts(path) == TEXTS
    request.getfixturevalue("tiny_tasks")
    assert mill.texts(path) == TEXTS


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        *[(name, name) for name in ("cp1252", "utf-16-be", "utf-32", "utf-32-be")],
        ("utf-8-sig", "cp1252"),
        ("utf-16-le", "utf-16"),
    ],
)
def test_a_named_encoding_counts_unless_a_mark_says_otherwise(mill, tiny_tasks, saved, named):
    lines = [f"tr\xe8s bien \u2013 {number}" for number in range(200)]
    assert mill.texts(mill.file("\n".join(lines).encode(saved), "a.txt"), encoding=named) == lines


@pytest.mark.parametrize("input_format", ["auto", "text"])
def test_utf8_with_a_nul_is_not_read_as_utf16(mill, input_format):
    lines = ["A\0 stray byte.", "<s> Plain text."]
    path = mill.file("\n".join(lines).encode(), "a.txt")
    assert mill.texts(path, input_format=input_format) == lines


@pytest.mark.parametrize("size", [1, 2, 3, 7, 11, 64])
def test_gzip_members_with_names_are_read_wherever_the_blocks_end(size):
    with gzip.GzipFile("a-long-name.jsonl", "wb", fileobj=(named := io.BytesIO())) as file:
        file.write(LINES)
    # The first member fills the head, which is taken whole.
    start = random.Random(0).randbytes(70_000)
    first, rest = gzip.compress(start), named.getvalue() * 2 + bytes(5) + gzip.compress(b"end")
    blocks = [first, *(rest[at : at + size] for at in range(0, len(rest), size))]
    assert b"".join(Unpacker().unpacked(iter(blocks))[1]) == start + LINES * 2 + b"end"


@pytest.mark.parametrize("seed", range(8))
def test_each_line_belongs_to_one_range_wherever_the_cuts_fall(mill, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(sizing, "task_bytes", lambda _: 5 + seed)
    lines = ["é" * chance.choice([1, 1, 2, 3, 20]) + str(number) for number in range(25)]
    content = "".join(line + chance.choice(["\n", "\r\n", "\n\n", "\r"]) for line in lines)
    assert mill.texts(mill.file(content.encode(), "lines.txt")) == lines


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", ["one", " two", "three"]),
        ("paragraph", ["one\n two", "three"]),
        ("file", ["one\n two\n\n\nthree\n"]),
    ],
)
def test_plain_text_is_cut_into_the_unit_asked_for(mill, unit, expected):
    path = mill.file("one\r\n two\r\n\r\n\r\nthree\r\n".encode("utf-8-sig"), "book.txt")
    assert mill.texts(path, text_unit=unit) == expected


@pytest.mark.parametrize("encode", [json_lines, parquet, arrow])
def test_each_key_gives_a_dataset_and_may_be_nested(mill, encode):
    records = [{"text": t, "meta": {"title": t[::-1]}, "a.b": t * 2} for t in texts(20)]
    result = mill.run(mill.file(encode(records), "c"), json_keys=("text", "meta.title", "a.b"))
    found = {output["key"]: read_texts(output["prefix"]) for output in result["outputs"]}
    assert found == {
        "text": texts(20),
        "meta.title": [text[::-1] for text in texts(20)],
        "a.b": [text * 2 for text in texts(20)],
    }
    assert result["outputs"][1]["prefix"].endswith("0_meta.title_document")


def test_folders_and_globs_are_read_in_order_without_what_is_not_data(mill):
    for name in ("in/b/2.jsonl", "in/a.jsonl", "in/b/1.jsonl", "in/.cache/x.jsonl"):
        mill.file([name], name)
    mill.file(b"About this corpus", "in/README.md")
    folder = mill.folder / "in"
    result = mill.run(folder)
    assert read_texts(result["prefix"]) == ["in/a.jsonl", "in/b/1.jsonl", "in/b/2.jsonl"]
    assert "README.md" in result["warnings"][0]
    assert mill.texts(folder / "b/*.jsonl", folder / "a.jsonl")[-1] == "in/a.jsonl"
    assert mill.texts(folder / "**/[a2].jsonl") == ["in/a.jsonl", "in/b/2.jsonl"]
    with pytest.raises(ShardmillError, match="no data file matches"):
        mill.run(folder / "*.gz")


def test_a_saved_dataset_gives_one_split_without_its_caches(mill):
    mill.file(b'{"splits": ["train", "test"]}', "saved/dataset_dict.json")
    for split in ("train", "test"):
        names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
        state = {"_data_files": [{"filename": name} for name in names]}
        mill.file(json.dumps(state).encode(), f"saved/{split}/state.json")
        mill.file(b"{}", f"saved/{split}/dataset_info.json")
        for number, name in enumerate([*names, "cache-1.arrow"]):
            mill.file(arrow([{"text": f"{split} {number}"}]), f"saved/{split}/{name}")
    assert mill.texts(mill.folder / "saved") == ["train 0", "train 1"]
    assert mill.texts(mill.folder / "saved", split="test") == ["test 0", "test 1"]
    with pytest.raises(ShardmillError, match="choose one with --split"):
        mill.run(mill.folder / "saved", split="dev")


def test_many_small_files_share_tasks(mill):
    documents = texts(400)
    for number, text in enumerate(documents):
        mill.file([text], f"in/{number:03}.jsonl")
    result = mill.run(mill.folder / "in")
    assert read_texts(result["prefix"]) == documents
    assert 4 < result["stats"]["tasks"] < 40


def test_the_tasks_of_a_large_file_read_only_their_own_ranges(mill):
    records = [{"text": text, "unused": "x" * 20_000} for text in texts(200)]
    path = mill.file(records)
    stats = mill.run(path)["stats"]
    assert stats["tasks"] > 12
    assert stats["bytes_read"] < 2.3 * path.stat().st_size  # once to scan, once to tokenize


def test_a_line_is_read_alike_among_plain_lines_and_beside_an_odd_one():
    chance, outcomes = random.Random(0), set()
    scraps = [b"", b" ", b"\t", b"\0", b",", b'"', b"\\", b"}", b"{}", b"\xff", b"\xed\xa0\xbd"]
    scraps += [rb"\ud83d", rb"\udc80", b"NaN", codecs.BOM_UTF8, b'"a": [], ', b', "b": null']
    for _ in range(3000):
        line = bytearray('{"a": "é x", "n": 1, "b": "y"}'.encode())
        at = chance.randrange(len(line) + 1)
        line[at : at + chance.randrange(3)] = chance.choice(scraps)
        (alone,), (beside,) = (
            read_lines([bytes(line) + end], ["a", "b"], as_json=True) for end in (b"\n", b"\n \n")
        )
        assert (alone.columns, alone.bad) == (beside.columns, beside.bad), line
        outcomes.add(alone.documents)
    assert outcomes == {0, 1}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("count", [3, 200])
def test_a_file_that_may_be_a_column_or_sentences_needs_a_choice(mill, tiny_tasks, count, indent):
    record = {"id": list(range(count)), "text": texts(count)}
    source = mill.file(json.dumps(record, indent=indent).encode(), "columns.json")
    with pytest.raises(ShardmillError, match=f"columns.json is one record with a list of {count} "):
        mill.run(source, skip_bad=True)
    (output,) = mill.run(source, input_format="json")["outputs"]
    assert (output["documents"], output["sequences"]) == (1, count)
    assert mill.run(mill.file([record, record]))["documents"] == 2
