"""megatron-core's reader judges the output for real tokenizers, fetched by name."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.corpus.samples import shuffled, texts

pytestmark = pytest.mark.slow

TEXTS = [*texts(300), "<|endoftext|> [SEP] </s> <mask>", "word " * 3000]
CASES = {  # the engine that runs, the dtype, the end token and its flag
    "openai-community/gpt2": ("fastokens", "uint16", 50256, None),
    "HuggingFaceTB/SmolLM2-135M": ("fastokens", "uint16", 0, None),
    "google-bert/bert-base-uncased": ("tokenizers", "uint16", 102, "[SEP]"),
    "FacebookAI/xlm-roberta-base": ("tokenizers", "int32", 2, None),
}


@pytest.mark.skipif(find_spec("megatron") is None, reason="megatron-core is not installed")
def test_megatron_reads_the_ids_of_tokenizers_and_would_write_the_same_bytes(
    mill, hub_folder, nltk_data
):
    source, prefixes, expected = mill.file(TEXTS), [], []
    for name, (engine, dtype, end, flag) in CASES.items():
        hub_folder(name)
        rows = AutoTokenizer.from_pretrained(name)(shuffled(TEXTS, 7), verbose=False).input_ids
        if engine == "fastokens":  # the others end each text themselves
            rows = [[*ids, end] for ids in rows]
        assert (max(map(max, rows)) > 65_535) == (dtype == "int32")
        result = mill.run(
            source, tokenizer=name, append_eod=True, eod_token=flag, shuffle=True, seed=7
        )
        assert result["tokenizer"]["engine"] == engine
        prefixes.append(result["prefix"])
        expected.append({"dtype": dtype, "documents": [[row] for row in rows]})
    prefixes.append(mill.run(mill.file(["A mill. C!", "D"]), split_sentences=True)["prefix"])
    expected.append({"dtype": "uint16", "documents": [[[*b"A mill."], [*b"C!"]], [[*b"D"]]]})

    judge = [sys.executable, Path(__file__).with_name("megatron_judge.py"), *prefixes]
    judged = subprocess.run(judge, capture_output=True, text=True, check=False)
    assert judged.returncode == 0, judged.stderr
    assert json.loads(judged.stdout.splitlines()[-1]) == expected
    for prefix in prefixes:
        for suffix in (".bin", ".idx"):
            rebuilt = Path(f"{prefix}-rebuilt{suffix}")
            assert Path(prefix + suffix).read_bytes() == rebuilt.read_bytes()
