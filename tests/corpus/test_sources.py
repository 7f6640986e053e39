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


def folder_of(mill, names):
    for name in names:
        mill.file(name.encode() if name.endswith((".txt", ".py")) else [name], f"in/{name}")
    return mill.folder / "in"


@pytest.mark.parametrize("ending", ["", "/**/*.json*"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/00.jsonl", "test.jsonl"),
        ("en/c4-train.00000-of-01024.json", "en/c4-test.00000-of-00008.json"),
        ("split=train/part-0.jsonl", "split=test/part-0.jsonl"),
    ],
)
def test_the_splits_of_a_downloaded_dataset_are_kept_apart(mill, train, test, ending):
    source = f"{folder_of(mill, [train, test, 'loader.py'])}{ending}"
    result = mill.run(source)
    assert read_texts(result["prefix"]) == [train] and test in str(result["warnings"])
    assert mill.texts(source, split="test") == [test]
    assert sorted(mill.texts(source, split="all")) == sorted([train, test])
    with pytest.raises(ShardmillError, match="no validation split"):
        mill.run(source, split="validation")


def test_held_out_files_among_unmarked_ones_need_a_choice(mill):
    folder = folder_of(mill, ["00.jsonl", "val.jsonl"])
    with pytest.raises(ShardmillError, match=r"val\.jsonl. Pass --split train"):
        mill.run(folder)
    assert mill.texts(folder, split="train") == ["00.jsonl"]
    assert mill.texts(folder / "val*") == ["val.jsonl"]


@pytest.mark.parametrize("held", ["test", "valid"])
@pytest.mark.parametrize(
    ("name", "pattern"), [("{}.jsonl", "*"), ("{}/0.jsonl", "*"), ("{}/0.jsonl", "*/*")]
)
def test_splits_that_a_shell_has_expanded_need_a_choice(mill, held, name, pattern):
    names = sorted(map(name.format, ("train", held)))
    sources = sorted(folder_of(mill, names).glob(pattern))
    with pytest.raises(ShardmillError, match=f"training data: .*/{held}.*--split all"):
        mill.run(*sources)
    assert mill.texts(*sources, split="all") == names


def test_splits_that_were_named_one_by_one_are_read(mill):
    names = ["train.jsonl", "test.jsonl"]
    folder = folder_of(mill, names)
    result = mill.run(*(folder / name for name in names))
    assert read_texts(result["prefix"]) == names and "test.jsonl" in str(result["warnings"])


def test_a_title_with_the_word_test_is_no_split(mill):
    names = ["a-test-of-time.txt", "contest.txt", "mill.txt"]
    assert mill.texts(folder_of(mill, [*names, "loader.py"])) == names


def test_text_beside_records_needs_a_choice_and_code_can_be_a_corpus(mill):
    folder = folder_of(mill, ["data/0.jsonl", "urls/v1.txt", "code/a.py"])
    with pytest.raises(ShardmillError, match=r"may be no data: .*urls/v1\.txt"):
        mill.run(folder)
    assert mill.texts(folder / "code", text_unit="file") == ["code/a.py"]


def test_a_forgotten_prefix_does_not_cost_the_last_file(mill):
    first, last = mill.file(["a"], "a.jsonl"), mill.file(["b"], "b.jsonl")
    with pytest.raises(ShardmillError, match=r"b\.jsonl is a file.*prefix missing"):
        mill.run(first, destination=last)
    assert mill.texts(first, last, destination=last) == ["a", "b"]


@pytest.mark.parametrize("ending", [".gz", "~", ".part", ".gz.bak"])
def test_a_copy_beside_a_file_is_read_only_on_request(mill, ending):
    mill.file(["a"], "in/a.jsonl")
    mill.file(["a"], f"in/a.jsonl{ending}")
    with pytest.raises(ShardmillError, match="may hold the same documents"):
        mill.run(mill.folder / "in")
    assert mill.texts(mill.folder / "in/*.jsonl", mill.folder / f"in/*{ending}") == ["a", "a"]
