import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.checkpoint.conftest import live  # noqa: F401
from tests.support.checkpoints import DATA


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def trainer_run():
    """A real Trainer's checkpoint, under the name that the pages use."""
    return shutil.copytree(DATA / "trainer-z2/checkpoint-3", Path("out/checkpoint-500"))


@pytest.fixture
def lora_run(trainer_run):
    """Its base, which was built in memory and so has no name, becomes that run's model."""
    run = shutil.copytree(DATA / "trainer-z3-lora/checkpoint-3", Path("lora/checkpoint-500"))
    settings = json.loads((run / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(trainer_run.resolve())
    (run / "adapter_config.json").write_text(json.dumps(settings))
    return run


@pytest.fixture
def tokenizer_files():
    """Of a tokenizer whose ids are the text's bytes. The end token is 256."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<end>"])
    config = {"eos_token": "<end>", "tokenizer_class": "TokenizersBackend"}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }
