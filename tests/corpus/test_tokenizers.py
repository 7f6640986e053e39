"""The ids are those of `tokenizers`, and the end token is never a guess."""

import asyncio
import json
import random
import shutil

import numpy as np
import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from shardmill_workers.corpus.tokenizing import fast_engines, probing, word_cache
from shardmill_workers.corpus.tokenizing.reference import Reference
from shardmill_workers.corpus.tokenizing.spec import load_spec
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_rows, texts

TEXTS = [*texts(200), "<s> <mask>  a<mask>b </s>", " ", "e\u0301 \ufb01"]


def trained(**parts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def saved(mill, tokenizer, **configs):
    for name, config in configs.items():
        mill.file(json.dumps(config).encode(), f"tokenizer/{name}.json")
    return mill.file(tokenizer.to_str().encode(), "tokenizer/tokenizer.json")


def ids_of(tokenizer, documents=TEXTS, **options):
    return [encoding.ids for encoding in tokenizer.encode_batch(documents, **options)]


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"post_processor": processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])},
        {"post_processor": processors.RobertaProcessing(("</s>", 1), ("<s>", 0))},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.NFC()},
        {"normalizer": normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])},
    ],
    ids=["plain", "start token", "both ends", "prefix space", "nfc", "lower case"],
)
def test_every_engine_gives_the_ids_of_tokenizers(mill, parts):
    tokenizer = trained(**parts)
    source, path = mill.file(TEXTS), saved(mill, tokenizer)
    assert read_rows(mill.run(source, tokenizer=path)["prefix"]) == ids_of(tokenizer)
    slow = mill.run(source, tokenizer=path, tokenizer_engine="tokenizers")
    assert slow["tokenizer"]["engine"] == "tokenizers"
    assert read_rows(slow["prefix"]) == ids_of(tokenizer)
    bare = mill.run(source, tokenizer=path, no_special_tokens=True)
    assert read_rows(bare["prefix"]) == ids_of(tokenizer, add_special_tokens=False)


@pytest.mark.parametrize("engine", ["auto", "tokenizers"])
def test_the_files_truncation_padding_and_dropout_are_ignored(mill, engine):
    tokenizer = trained()
    expected = ids_of(tokenizer)
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=300)
    tokenizer.model.dropout = 0.5
    path = mill.file(tokenizer.to_str().encode("utf-8-sig"), "mine.json")
    result = mill.run(mill.file(TEXTS), tokenizer=path, tokenizer_engine=engine)
    assert read_rows(result["prefix"]) == expected


def test_an_engine_that_differs_on_the_corpus_leaves_no_trace(mill, monkeypatch, tiny_tasks):
    encode = fast_engines.Fastokens.encode

    def wrong_on_one_word(self, batch):
        return encode(self, [text.replace("quern", "stone") for text in batch])

    monkeypatch.setattr(fast_engines.Fastokens, "encode", wrong_on_one_word)
    tokenizer, documents = trained(), [*TEXTS[:40], *["a quern"] * 40]
    path = saved(mill, tokenizer)
    assert mill.run(mill.file(TEXTS[:40]), tokenizer=path)["tokenizer"]["engine"] == "fastokens"
    result = mill.run(mill.file(documents), tokenizer=path)
    assert result["tokenizer"]["engine"] == "tokenizers"
    assert "fastokens gave other ids" in result["warnings"][0]
    assert read_rows(result["prefix"]) == ids_of(tokenizer, documents)


def test_an_empty_text_is_dropped_although_it_would_get_special_tokens(mill):
    tokenizer = trained(post_processor=processors.RobertaProcessing(("</s>", 1), ("<s>", 0)))
    path = saved(mill, tokenizer)
    result = mill.run(mill.file(["", "a", ""]), tokenizer=path, append_eod=True, eod_id=7)
    assert read_rows(result["prefix"]) == [[*tokenizer.encode("a").ids, 7]]
    assert (result["documents"], result["tokens"], result["dropped"]["empty"]) == (1, 4, 2)


@pytest.mark.parametrize(
    ("configs", "flags", "expected"),
    [
        ({"tokenizer_config": {"eos_token": "</s>"}, "config": {"eos_token_id": 9}}, {}, 1),
        ({"special_tokens_map": {"eos_token": {"content": "</s>"}}}, {}, 1),
        ({"tokenizer_config": {"eos_token": None}, "config": {"eos_token_id": 0}}, {}, 0),
        ({"config": {"text_config": {"eos_token_id": [9]}}}, {}, 9),
        ({"config": {"eos_token_id": 9}}, {"eod_token": "<s>"}, 0),
        ({}, {"eod_id": 0}, 0),
        ({}, {}, "no config of .* has eos_token"),
        ({"config": {"eos_token_id": [0, 1]}}, {}, "no single end token"),
        ({"config": {"eos_token_id": 50256}}, {}, "50256, from config.json, is no token"),
        ({}, {"eod_token": "<eod>"}, "'<eod>', from --eod-token, is no token"),
        ({}, {"eod_id": 1 << 70}, "from --eod-id, is no token"),
    ],
)
def test_the_end_token_comes_from_a_config_or_a_flag(mill, configs, flags, expected):
    options = {"tokenizer": saved(mill, trained(), **configs), "append_eod": True, **flags}
    if isinstance(expected, str):
        with pytest.raises(ShardmillError, match=expected):
            mill.run(mill.file(["a"]), **options)
    else:
        assert read_rows(mill.run(mill.file(["a"]), **options)["prefix"])[0][1:] == [expected]


@pytest.mark.parametrize(
    ("largest", "dtype"), [(65_498, "uint16"), (65_499, "int32"), (99_999, "int32")]
)
def test_the_dtype_fits_the_largest_id_even_of_a_vocabulary_with_gaps(mill, largest, dtype):
    definition = {"model": {"type": "WordLevel", "vocab": {"a": 0, "z": largest}, "unk_token": "a"}}
    path = mill.file(json.dumps(definition).encode(), "words.json")
    result = mill.run(mill.file(["z"]), tokenizer=path)
    assert result["outputs"][0]["dtype"] == np.dtype(dtype)
    assert read_rows(result["prefix"]) == [[largest]]


def test_what_is_no_tokenizer_is_named(mill, byte_tokenizer):
    source = mill.file(["a"])
    for path, reason in [
        (mill.folder / "absent.json", "does not exist"),
        (mill.file(b"{}", "model/config.json").parent, "has no tokenizer.json"),
        (mill.file(b"\n\x0e\n\x05<unk>\x15\xff", "tokenizer.model"), "SentencePiece"),
        (mill.file((byte_tokenizer / "tokenizer.json").read_bytes()[:-9], "cut.json"), "whole"),
    ]:
        with pytest.raises(ShardmillError, match=f"{path}.* {reason}"):
            mill.run(source, tokenizer=path)


def test_megatrons_gpt2_files_give_gpt2s_ids(mill, hub_folder):
    folder = hub_folder("openai-community/gpt2")
    merges = mill.file((folder / "merges.txt").read_bytes().replace(b"\n", b"\r\n"), "merges.txt")
    result = mill.run(
        mill.file(TEXTS), vocab_file=folder / "vocab.json", merge_file=merges, append_eod=True
    )
    expected = ids_of(Tokenizer.from_file(str(folder / "tokenizer.json")))
    assert read_rows(result["prefix"]) == [[*ids, 50256] for ids in expected]


def test_megatrons_bert_vocabulary_gives_berts_ids_without_cls_and_sep(mill, hub_folder):
    folder = hub_folder("google-bert/bert-base-uncased")
    vocabulary = shutil.copy(folder / "vocab.txt", mill.folder)
    result = mill.run(
        mill.file(TEXTS), vocab_file=vocabulary, tokenizer_type="BertWordPieceLowerCase"
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert read_rows(result["prefix"]) == list(
        filter(None, ids_of(tokenizer, add_special_tokens=False))
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", fast_engines.Fastokens),
        ("HuggingFaceTB/SmolLM2-135M", fast_engines.Fastokens),
        ("google-bert/bert-base-uncased", word_cache.WordCache),
        ("FacebookAI/xlm-roberta-base", word_cache.WordCache),
    ],
)
def test_a_fast_engine_agrees_on_random_unicode(mill, hub_folder, monkeypatch, name, kind):
    monkeypatch.setattr(word_cache, "_REMEMBERED_BYTES", 100_000)
    fast, chance = fast_engine_for(mill, hub_folder(name)), random.Random(1)
    assert type(fast) is kind
    blocks = [(0, 0x100), (0x300, 0x370), (0x600, 0x610), (0x2000, 0x2070), (0xFDF0, 0xFF80)]
    parts = [chr(code) for block in blocks for code in range(*block)]
    parts += [" "] * 300 + ["<mask>", "[SEP]", "<|endoftext|>", "\u0340\u0301", "word"] * 10
    for _ in range(10):
        fast.require_agreement(["".join(chance.choices(parts, k=9)) for _ in range(500)])


@pytest.mark.parametrize(
    ("pattern", "engine"),
    [
        (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
            "fastokens",
        ),
        (r" ?\p{L}+| ?[\p{P}\p{S}]+|\s*[\r\n]+|\s+(?!\S)|\s+", "fastokens"),
        (r"\w+|[^\w\s]+", "tokenizers"),
    ],
    ids=["contractions", "spaces", "word characters"],
)
def test_what_regex_engines_dispute_is_split_as_tokenizers_splits_it(mill, pattern, engine):
    """The vocabulary merges across the disputed places alone, so that no probe shows them."""
    odd = ["it'\u017fK", "x  \u180e\n", "Q\u0bbe"]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pairs = ["\u017fK", " \u180e", "Q\u0bbe"]
    first, second, third = (spell.pre_tokenize_str(pair)[0][0] for pair in pairs)
    merges = [tuple(first[-2:]), tuple(second[:2]), tuple(third[:2])]
    tokens = [*sorted(spell.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    documents = ["plain"] * 500 + odd + ["plain"] * 500
    result = mill.run(mill.file(documents), tokenizer=saved(mill, tokenizer))
    assert read_rows(result["prefix"]) == ids_of(tokenizer, documents)
    assert (result["tokenizer"]["engine"], result["warnings"]) == (engine, [])


def fast_engine_for(mill, tokenizer):
    spec = asyncio.run(load_spec(mill.request("unused", tokenizer=tokenizer), []))
    return probing.find_fast_engine(Reference(spec))


@pytest.mark.parametrize("marks", ["^", "~.", ""])
def test_words_that_hold_or_become_the_mark_between_words_keep_their_ids(mill, marks):
    vocabulary = {word: number for number, word in enumerate(["?", "a", "b", *marks])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    fast, chance = fast_engine_for(mill, saved(mill, tokenizer)), random.Random(2)
    assert isinstance(fast, word_cache.WordCache)
    documents = ["".join(chance.choices("aabb   ^~.\uff3e\uff5e", k=30)) for _ in range(300)]
    ids, sizes = fast.encode(documents)
    found = [row.tolist() for row in np.split(ids, np.cumsum(sizes)[:-1])]
    assert found == ids_of(tokenizer, documents)


def test_words_are_not_cached_where_a_tokenizer_looks_across_a_space(mill):
    def words(normalizer=None, added=()):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.normalizer = normalizer or normalizers.NFC()
        tokenizer.add_tokens(list(added))
        return fast_engine_for(mill, saved(mill, tokenizer))

    assert isinstance(words(added=["York"]), word_cache.WordCache)
    assert words(added=["New York", "York"]) is None
    assert words(normalizers.Replace("New York", "a")) is None
