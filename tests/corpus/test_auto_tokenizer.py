"""A folder or a name gives the ids of transformers' `AutoTokenizer`."""

import io
import json
import sys

import pytest
import sentencepiece
from transformers import AutoTokenizer

from shardmill_workers.corpus.tokenizing import auto_tokenizer
from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_rows, texts
from tests.corpus.test_tokenizers import fast_engine_for, saved, trained

TEXTS = [*texts(30), "Call <|tool|> now </s>.", "Hello"]


@pytest.mark.parametrize(
    "setting",
    [
        {"add_prefix_space": True},
        {"added_tokens_decoder": {"401": {"content": "<|tool|>", "special": True}}},
        {"split_special_tokens": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_only_the_config_has_counts(mill, setting):
    config = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>", "bos_token": "<s>"}
    config |= {"eos_token": "</s>", **setting}
    file, source = saved(mill, trained(), tokenizer_config=config), mill.file(TEXTS)
    expected = AutoTokenizer.from_pretrained(file.parent)(TEXTS).input_ids
    assert read_rows(mill.run(source, tokenizer=file.parent)["prefix"]) == expected
    assert read_rows(mill.run(source, tokenizer=file)["prefix"]) != expected


def test_a_sentencepiece_model_alone_is_read_and_then_comes_from_the_cache(mill, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    sizes = {"vocab_size": 100, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=(model := io.BytesIO()), **sizes
    )
    folder = mill.file(model.getvalue(), "llama/tokenizer.model").parent
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    expected = [[*ids, 2] for ids in AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids]
    for _ in range(2):
        result = mill.run(mill.file(TEXTS), tokenizer=folder, append_eod=True)
        assert read_rows(result["prefix"]) == expected
        monkeypatch.setattr(auto_tokenizer, "_ask", None)


def test_a_folders_code_is_never_run(mill):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    folder = saved(mill, trained(), tokenizer_config=config).parent
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(ShardmillError, match="AutoTokenizer gives no usable tokenizer"):
        mill.run(mill.file(["a"]), tokenizer=folder)
    assert not (folder / "ran").exists()


def test_append_eod_adds_nothing_where_the_tokenizer_ends_each_text(mill, hub_folder):
    hub_folder(name := "google-t5/t5-small")
    result = mill.run(mill.file(TEXTS), tokenizer=name, append_eod=True)
    assert read_rows(result["prefix"]) == AutoTokenizer.from_pretrained(name)(TEXTS).input_ids


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_a_fast_engine_gives_the_same_ids_for_all_of_unicode(mill, hub_folder, name):
    """Each character stands once after a letter or a space; the first plane's, after both."""
    hub_folder(name)
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    parts = [f"{'a '[at % 2]}{c}" for at, c in enumerate(characters)]
    parts += [f"{' a'[at % 2]}{c}'s" for at, c in enumerate(characters[:0x10000])]
    documents = ["".join(parts[at : at + 64]) for at in range(0, len(parts), 64)]
    fast, auto = fast_engine_for(mill, name), AutoTokenizer.from_pretrained(name)
    for at in range(0, len(documents), 1000):
        some = documents[at : at + 1000]
        expected = auto(some, return_attention_mask=False, verbose=False).input_ids
        assert fast.encode(some).ids.tolist() == [number for ids in expected for number in ids]
