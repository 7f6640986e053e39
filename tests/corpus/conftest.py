import itertools
import json
from pathlib import Path

import nltk.data
import pytest
from huggingface_hub import snapshot_download
from nltk.tokenize.punkt import PunktParameters, save_punkt_params
from tokenizers import Tokenizer, decoders, models

from shardmill_workers.corpus import joining, shards, sizing, sorted_runs
from shardmill_workers.corpus.reading import bridge
from shardmill_workers.corpus.request import PreprocessRequest
from tests.corpus.samples import json_lines, read_texts
from tests.support import jobs


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory):
    """A folder with a tokenizer whose ids are the text's bytes. The end token is 256."""
    folder = tmp_path_factory.mktemp("bytes")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    return folder


@pytest.fixture(scope="session")
def hub_folder():
    def download(name):
        try:
            patterns = ["tokenizer.json", "vocab.*", "merges.txt"]
            return Path(snapshot_download(name, allow_patterns=patterns))
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return download


@pytest.fixture
def nltk_data(tmp_path, monkeypatch):
    """NLTK's only folder, with a small English model."""
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk_data")])
    parameters, folder = PunktParameters(), tmp_path / "nltk_data/tokenizers/punkt_tab/english"
    parameters.abbrev_types = {"dr"}
    folder.mkdir(parents=True)
    save_punkt_params(parameters, str(folder))
    return tmp_path / "nltk_data"


@pytest.fixture
def tiny_tasks(monkeypatch):
    """Makes a small corpus cross every kind of boundary, in jobs that run in this process."""
    monkeypatch.setattr(sizing, "task_bytes", lambda _: 1500)
    monkeypatch.setattr(sizing, "bucket_bytes", lambda _: 6000)
    monkeypatch.setattr(bridge, "BLOCK_BYTES", 211)
    monkeypatch.setattr(sorted_runs, "SLOTS", 3)
    monkeypatch.setattr(shards, "INDEX_BLOCK", 7)
    monkeypatch.setattr(joining, "INDEX_BLOCK", 11)
    monkeypatch.setattr(joining, "_COPY_TASK_BYTES", 5000)
    monkeypatch.setattr(joining, "_COPY_BLOCK_BYTES", 999)


class Mill:
    """Runs jobs in a folder, each with a new prefix."""

    def __init__(self, folder, tokenizer):
        self.folder, self._tokenizer, self._numbers = folder, tokenizer, itertools.count()

    def file(self, content, name="corpus.jsonl"):
        """`content` is bytes, or documents to write as JSON Lines."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json_lines(content))
        return path

    def request(self, *sources, **options):
        options.setdefault("destination", self.folder / f"out/{next(self._numbers)}")
        if "vocab_file" not in options:
            options.setdefault("tokenizer", self._tokenizer)
        options = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}
        return PreprocessRequest(source=tuple(map(str, sources)), **options)

    def run(self, *sources, engine=None, **options):
        """The result, with the first dataset's prefix under "prefix"."""
        result = jobs.run(self.request(*sources, **options), engine=engine)
        return {**result, "prefix": result["outputs"][0]["prefix"]}

    def texts(self, *sources, **options):
        return read_texts(self.run(*sources, **options)["prefix"])


@pytest.fixture
def mill(tmp_path, byte_tokenizer):
    return Mill(tmp_path, byte_tokenizer)
