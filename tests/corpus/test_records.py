"""The record beside a dataset: tokenizers are not mixed, and no part is overwritten."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from shardmill.loader import TokenLoader
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_texts
from tests.corpus.test_shards_and_merge import merge
from tests.support.datasets import folder_bytes, write_dataset


def words(mill, name, vocabulary="? the a b", normalizer=None):
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(vocabulary.split())}, "?"))
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizers.Whitespace(), normalizer
    return mill.file(tokenizer.to_str(pretty=name == "same").encode(), f"{name}.json")


@pytest.mark.parametrize(
    "change",
    [{"vocabulary": "? the b a"}, {"normalizer": normalizers.Lowercase()}],
    ids=["ids", "case"],
)
def test_merge_and_the_loader_refuse_different_tokenizers(mill, change):
    source = mill.file(["a b a b", "b b a"])
    first, same, other = (
        mill.run(source, tokenizer=tokenizer, shard_size="8")["prefix"]
        for tokenizer in (words(mill, "one"), words(mill, "same"), words(mill, "other", **change))
    )
    unrecorded = write_dataset(mill.folder / "megatron", [[1, 2, 3]])
    merged = merge(mill.folder / "all", unrecorded, first, same)["prefix"]
    assert next(TokenLoader([merged, same, unrecorded], 2, 1))["input_ids"].shape == (1, 2)
    for data in ([first, other], [merged, f"{other}-00000"]):
        with pytest.raises(ShardmillError, match=r"tokenizer .*one\.json, .* with .*other\.json"):
            merge(mill.folder / "mixed", *data)
        with pytest.raises(ValueError, match="tokenizer"):
            TokenLoader(data, 2, 1)


def test_one_tokenizer_is_the_same_by_its_name_its_file_and_megatrons_files(mill, hub_folder):
    source, folder = mill.file(["a b"]), hub_folder(name := "openai-community/gpt2")
    ways = [{"tokenizer": name}, {"tokenizer": folder / "tokenizer.json"}]
    ways.append({"vocab_file": folder / "vocab.json", "merge_file": folder / "merges.txt"})
    prefixes = [mill.run(source, **way)["prefix"] for way in ways]
    assert merge(mill.folder / "all", *prefixes)["documents"] == 3


def test_a_record_says_how_its_dataset_was_made_and_changes_no_fingerprint(mill):
    prefix = mill.run(source := mill.file(["a mill"]), append_eod=True, shuffle=True)["prefix"]
    file = Path(f"{prefix}.record.json")
    record, state = json.loads(file.read_text()), TokenLoader(prefix, 2, 1).state_dict()
    assert (record["job"], record["eod_id"], record["sources"]) == (
        "preprocess",
        256,
        [str(source)],
    )
    assert (record["files"], record["options"]["shuffle"]) == ({".bin": 14, ".idx": 62}, True)
    file.write_text(json.dumps({**record, "files": {"/../x.bin": 1}}))
    with pytest.raises(ShardmillError, match=r"record\.json is damaged"):
        TokenLoader(prefix, 2, 1)
    file.unlink()
    assert TokenLoader(prefix, 2, 1).state_dict() == state


@pytest.mark.parametrize("maker", ["preprocess", "megatron", "merge"])
@pytest.mark.parametrize("suffix", ["", ".idx"])
@pytest.mark.parametrize("pattern", ["parts/{}", "parts/{}/data"])
def test_merge_with_the_prefix_forgotten_spares_the_last_part(mill, maker, suffix, pattern):
    parts = []
    for name in ("books", "code", "web"):
        prefix = mill.folder / pattern.format(name)
        if maker == "preprocess":
            parts.append(mill.run(mill.file([name]), destination=prefix)["prefix"])
        elif maker == "merge":
            raw = write_dataset(mill.folder / f"raw/{name}", [list(name.encode())])
            parts.append(merge(prefix, raw)["prefix"])
        else:
            parts.append(write_dataset(prefix, [list(name.encode())]))
    before = folder_bytes(mill.folder / "parts")
    with pytest.raises(ShardmillError, match=f"{parts[-1]} .*is the output prefix missing"):
        merge(*(part + suffix for part in (parts[-1], *parts[:-1])), overwrite=True)
    assert folder_bytes(mill.folder / "parts") == before


def test_a_merge_is_replaced_by_one_of_other_parts_unless_it_is_numbered_like_them(tmp_path):
    a, b, c = (write_dataset(tmp_path / name, [list(name.encode())]) for name in ("a", "b", "c1"))
    for name in ("all", "c2"):
        merge(tmp_path / name, a)
    assert read_texts(merge(tmp_path / "all", b, c, overwrite=True)["prefix"]) == ["b", "c1"]
    with pytest.raises(ShardmillError, match="c2 looks like one more part"):
        merge(tmp_path / "c2", b, c, overwrite=True)


@pytest.mark.parametrize(
    ("made_of", "suffix"),
    [
        (["raw/crawl", "raw/news"], ""),
        (["parts/crawl", "parts/news"], ""),
        (["parts/books", "raw/news"], ".idx"),
        (["parts/books"], ".idx"),
    ],
)
def test_a_merge_that_is_the_last_of_other_kinds_of_parts_is_spared(tmp_path, made_of, suffix):
    books, code = (write_dataset(tmp_path / f"parts/{name}", [[1]]) for name in ("books", "code"))
    web = merge(tmp_path / "parts/web", *(write_dataset(tmp_path / n, [[2]]) for n in made_of))
    for file in [*tmp_path.rglob("crawl.*"), *tmp_path.rglob("news.*")]:
        file.unlink()
    before = folder_bytes(tmp_path / "parts")
    with pytest.raises(ShardmillError, match=r"parts/web .*is the output prefix missing"):
        merge(*(part + suffix for part in (web["prefix"], books, code)), overwrite=True)
    assert folder_bytes(tmp_path / "parts") == before


def test_a_merge_of_days_that_are_gone_is_replaced_by_one_of_later_days(tmp_path):
    days = [write_dataset(tmp_path / f"day{day}", [list(day.encode())]) for day in "1234"]
    merge(tmp_path / "recent", *days[:2])
    for file in tmp_path.glob("day[12].*"):
        file.unlink()
    assert read_texts(merge(tmp_path / "recent", *days[2:], overwrite=True)["prefix"]) == ["3", "4"]


def test_a_merge_of_merges_replaces_its_earlier_output(tmp_path):
    raw = [write_dataset(tmp_path / f"raw/{name}", [list(name.encode())]) for name in "abc"]
    a, b, c = (merge(tmp_path / Path(one).name, one)["prefix"] for one in raw)
    merge(tmp_path / "all", a, b)
    assert read_texts(merge(tmp_path / "all", c, b, overwrite=True)["prefix"]) == ["c", "b"]


def test_merge_spares_the_last_shard_of_a_dataset(mill):
    prefix = mill.run(mill.file(["a", "b"]), shard_size="2")["prefix"]
    with pytest.raises(ShardmillError, match="is a shard of"):
        merge(f"{prefix}-00001.idx", f"{prefix}-00000.idx", overwrite=True)


@pytest.mark.parametrize("recorded", [True, False])
def test_an_earlier_output_is_replaced_even_without_a_record(mill, recorded):
    a, b = (write_dataset(mill.folder / f"parts/{n}", [list(n.encode())]) for n in "ab")
    beside, apart = mill.folder / "parts/all", mill.folder / "all"
    for prefix in (beside, apart):
        merge(prefix, a, b)
    made = mill.run(mill.file(["old"]), destination=mill.folder / "c")["prefix"]
    for record in () if recorded else list(mill.folder.rglob("*.record.json")):
        record.unlink()
    assert read_texts(merge(beside, b, a, overwrite=True)["prefix"]) == ["b", "a"]
    assert read_texts(merge(apart, b, overwrite=True)["prefix"]) == ["b"]
    mill.run(mill.file(["new"]), destination=mill.folder / "c", overwrite=True)
    assert read_texts(made) == ["new"]


@pytest.mark.parametrize("source", ["parts", "parts/*", "parts/*.idx"])
def test_merge_does_not_leave_out_a_dataset_of_broken_links(tmp_path, source):
    write_dataset(tmp_path / "parts/web", [[1]])
    for name in ("books.bin", "books.idx"):
        (tmp_path / "parts" / name).symlink_to("unmounted")
    with pytest.raises(ShardmillError, match=r"broken link.*books"):
        merge(tmp_path / "all", tmp_path / source)
