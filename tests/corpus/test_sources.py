"""Which files of a folder or a glob are read."""

import pytest

from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_texts


@pytest.mark.parametrize(
    ("source", "broken"),
    [
        ("in", "b.jsonl"),
        ("in", "books"),
        ("in", "a/b.jsonl"),
        ("in/*.jsonl", "b.jsonl"),
        ("in/*/*.jsonl", "books"),
        ("in/**/*.jsonl", "a/books"),
        ("in/**/*.jsonl", "a/b.jsonl"),
        ("in/b.jsonl", "b.jsonl"),
    ],
)
def test_a_broken_link_that_may_be_data_is_refused_by_name(mill, source, broken):
    mill.file(["one"], "in/a.jsonl")
    mill.file(["two"], "in/a/a.jsonl")
    (mill.folder / "in" / broken).symlink_to("unmounted")
    with pytest.raises(ShardmillError, match=f"broken link.*in/{broken};"):
        mill.run(mill.folder / source)


@pytest.mark.parametrize(
    ("source", "broken"),
    [("in", "README.md"), ("in", ".cache"), ("in/*.jsonl", "books"), ("in/**/*.jsonl", "b.png")],
)
def test_a_broken_link_that_would_not_be_read_does_no_harm(mill, source, broken):
    mill.file(["one"], "in/a.jsonl")
    (mill.folder / "in" / broken).symlink_to("unmounted")
    assert mill.texts(mill.folder / source) == ["one"]


@pytest.mark.parametrize("source", ["in", "in/**/*.jsonl"])
def test_what_a_link_names_again_is_read_once_and_in_its_own_place(mill, source):
    for name in ("b", "c", "d/e"):
        mill.file([name], f"in/{name}.jsonl")
    (mill.folder / "in/a.jsonl").symlink_to("c.jsonl")
    (mill.folder / "in/a").symlink_to("d")
    (mill.folder / "in/d/up").symlink_to("..")
    result = mill.run(mill.folder / source)
    assert read_texts(result["prefix"]) == ["b", "c", "d/e"]
    assert "in/a.jsonl" in result["warnings"][0]
