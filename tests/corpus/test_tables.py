"""CSV as spreadsheets save it, other shapes of JSON, and tables that repeat long values."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill_workers.corpus.reading import json_values, tables
from tests.corpus.samples import read_documents, texts
from tests.corpus.test_bad_input import refusal

TEXTS = [*texts(40), 'She said, "tr\xe8s bien";\tand\n\nleft|', " indented"]


def table(header=("id", "text"), rows=None, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *(rows or enumerate(TEXTS))])
    return buffer.getvalue()


TABLES = {
    "comma.csv": table().encode(),
    "semicolon.csv": table(delimiter=";").encode("utf-8-sig"),
    "pipe.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).encode(),
    "tab.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "windows.csv": table(lineterminator="\n").replace("\n", "\r\n").encode(),
    "mac.csv": table(lineterminator="\n").replace("\n", "\r").encode(),
    "title.csv": f"sep=;\nOur texts;\n;\n{table(delimiter=';')};\n\n".encode(),
    "capitals.csv": table(("Id", "Text ", ""), [(1, text, "") for text in TEXTS]).encode(),
    "one-column.csv": ("Texts\n" + table(["text"], [[t] for t in TEXTS], delimiter=";")).encode(),
    "joined.csv": (
        table(rows=[*enumerate(TEXTS[:5])]) + table(rows=[*enumerate(TEXTS[5:])])
    ).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"data": [{"text": text} for text in TEXTS]}).encode(),
    "wrapped-strings.json": json.dumps({"texts": TEXTS}, indent=1).encode(),
    "among-others.json": json.dumps(
        {"v": 1, "tags": [1], "rows": [{"text": t} for t in TEXTS], "meta": {}}, indent=0
    ).encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_documents_however_it_was_saved(mill, request, monkeypatch, name):
    path = mill.file(TABLES[name], name)
    assert mill.texts(path) == TEXTS
    request.getfixturevalue("tiny_tasks")
    monkeypatch.setattr(json_values, "_SMALL_OBJECT", 100)
    assert mill.texts(path) == TEXTS


@pytest.mark.parametrize("seed", range(6))
def test_any_text_comes_back_from_any_dialect(mill, tiny_tasks, seed):
    chance = random.Random(seed)
    documents = ["x" + "".join(chance.choices('a ,;|\t"\n\\\xe9', k=9)) for _ in range(60)]
    rows = [(text[::-1], text, "") for text in documents]
    content = table(("before", "text", "after"), rows, delimiter=",;|\t"[seed % 4])
    assert mill.texts(mill.file(content.encode(), "t.csv")) == documents


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (
            "a.csv",
            b'id,text\n1,"a\nb"\n2,one, two\n',
            "line 4: the row has 3 fields, and the header 2",
        ),
        ("a.csv", b'id,text\n1,a\n2,"cut\nshort', "line 3: broken quotes"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: the text is not valid UTF-8"),
        ("a.csv", b"id,body,kind\n1,a,text\n2,b,text\n", "no header names 'text'"),
        ("a.csv", b"text,text\na,b\n", "no header names 'text' once"),
        ("a.tsv", b'id\ttext\n1\t"Hi" he said\n', "--input-format unquoted-tsv"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "more that may be data"),
        ("a.json", b'{"turns": [{"text": "a"}]}\n{"turns": [{"text": "b"}]}', "no key 'text'"),
        ("a.json", b'{"title": "A mill", "tags": ["a", "b"]}', "no key 'text'"),
    ],
)
def test_what_is_ambiguous_is_refused(mill, name, content, reason):
    assert reason in refusal(mill, mill.file(content, name))


def test_quotes_may_be_text_and_a_record_may_hold_a_list_of_records(mill):
    path = mill.file(b'id\ttext\n1\t"Hi" he said\n2\t"open\n', "a.tsv")
    assert mill.texts(path, input_format="unquoted-tsv") == ['"Hi" he said', '"open']
    path = mill.file(b'{"data": [{"body": "a"}, {"text": "b"}]}', "a.json")
    assert mill.texts(path, skip_bad=True) == ["b"]
    assert mill.texts(mill.file([{"spans": [{"text": "a"}], "text": "a b"}])) == ["a b"]


def written(column, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": column}), buffer, **options)
    return buffer.getvalue()


def test_a_binary_column_is_text_and_a_list_is_sentences(mill):
    assert "row 2: the text is not valid" in refusal(mill, mill.file(written([b"a", b"\xff"])))
    assert mill.texts(mill.file(written([text.encode() for text in TEXTS]))) == TEXTS
    lists = [["One.", "Two."], [], ["Three."]]
    for content in (written(lists), [{"text": sentences} for sentences in lists]):
        assert read_documents(mill.run(mill.file(content), append_eod=True)["prefix"]) == [
            [[*b"One."], [*b"Two.", 256]],
            [[*b"Three.", 256]],
        ]


@pytest.mark.parametrize("kind", ["dictionary", "delta", "nested", "arrow"])
def test_a_tiny_table_of_one_long_repeated_text_is_read_a_few_rows_at_a_time(
    mill, monkeypatch, kind
):
    text, sizes, convert = "word " * 100_000, [], tables._records
    monkeypatch.setattr(tables, "_records", lambda rows: sizes.append(len(rows)) or convert(rows))
    column = pa.DictionaryArray.from_arrays([0] * 64, [text])
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    if kind == "delta":
        column = column.dictionary_decode()
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif kind == "nested":
        column = pa.StructArray.from_arrays([column], ["body"])
    content = written(column, **options)
    if kind == "arrow":
        with pa.ipc.new_stream(
            sink := io.BytesIO(), (rows := pa.table({"text": column})).schema
        ) as out:
            out.write_table(rows)
        content = sink.getvalue()
    key = "text.body" if kind == "nested" else "text"
    assert mill.texts(mill.file(content), count=1, json_keys=key) == [text]
    assert max(sizes) <= 16


def test_quotes_that_may_swallow_rows_of_a_tsv_need_a_choice(mill):
    path = mill.file(b'id\ttext\n1\t"Hello\n2\tyou\n3\tend"\n4\tfour\n', "talk.tsv")
    assert "talk.tsv, line 2: quotes join lines" in refusal(mill, path)
    assert mill.texts(path, input_format="unquoted-tsv") == ['"Hello', "you", 'end"', "four"]
    assert mill.texts(path, input_format="csv") == ["Hello\n2\tyou\n3\tend", "four"]
