"""`--split-sentences` and `--keep-newlines`."""

import time

import pytest
from nltk.tokenize.punkt import (
    PunktParameters,
    PunktSentenceTokenizer,
    PunktTokenizer,
    save_punkt_params,
)

from shardmill_workers.errors import ShardmillError
from tests.corpus.samples import read_documents, shuffled

STORY = "Dr. Mill paid 3.50 for it.  Was it good?\n\nIt was!\n"


pytestmark = pytest.mark.usefixtures("nltk_data")


def sentences(result):
    return [[bytes(row).decode() for row in rows] for rows in read_documents(result["prefix"])]


def test_each_sentence_is_a_sequence_and_the_last_has_the_end_token(mill):
    source = mill.file([STORY, " \n", "One."])
    result = mill.run(source, split_sentences=True, append_eod=True, eod_id=ord("$"))
    assert sentences(result) == [
        ["Dr. Mill paid 3.50 for it.", "Was it good?", "It was!$"],
        ["One.$"],
    ]
    assert result["prefix"].endswith("_text_sentence")
    assert result["dropped"]["empty"] == 1
    assert result["tokenizer"]["sentence_model"] == "punkt_tab/english"


def test_keep_newlines_loses_no_character(mill):
    result = mill.run(mill.file([f"\n{STORY}"]), split_sentences=True, keep_newlines=True)
    assert sentences(result) == [
        ["\nDr. Mill paid 3.50 for it.  ", "Was it good?\n\n", "It was!\n"]
    ]


def test_a_shuffle_keeps_each_documents_sentences_together(mill, tiny_tasks):
    documents = [[f"Mill {n} is word {k} of it." for k in range(1 + n % 5)] for n in range(120)]
    source = mill.file([" ".join(document) for document in documents])
    result = mill.run(source, split_sentences=True, shuffle=True, seed=3)
    assert sentences(result) == shuffled(documents, 3)


def test_an_installed_model_splits_as_nltk_does(mill, nltk_data):
    text = "Das ist z.b. Mehl. Dr. Korn mahlt."
    with pytest.raises(ShardmillError, match=r"no sentence model for german.*nltk\.downloader"):
        mill.run(mill.file([text]), split_sentences=True, lang="german")
    parameters, folder = PunktParameters(), nltk_data / "tokenizers/punkt_tab/german"
    parameters.abbrev_types = {"z.b"}
    folder.mkdir(parents=True)
    save_punkt_params(parameters, str(folder))
    result = mill.run(mill.file([text]), split_sentences=True, lang="german")
    assert sentences(result) == [PunktTokenizer("german").tokenize(text)]
    assert sentences(result)[0][:2] == ["Das ist z.b. Mehl.", "Dr."]
    assert not result["warnings"]


def test_a_long_document_may_take_longer_than_nltks_limit_for_one_pattern(mill, monkeypatch):
    decide = PunktSentenceTokenizer.text_contains_sentbreak

    def slowly(self, text):
        deadline = time.process_time() + 0.2
        while time.process_time() < deadline:
            pass
        return decide(self, text)

    monkeypatch.setattr(pytest.importorskip("nltk.redos"), "DEFAULT_TIMEOUT", 1.0)
    monkeypatch.setattr(PunktSentenceTokenizer, "text_contains_sentbreak", slowly)
    assert sentences(mill.run(mill.file(["It turns. " * 9]), split_sentences=True)) == [
        ["It turns."] * 9
    ]
