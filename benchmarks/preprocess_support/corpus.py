"""Varied text without a download: no passage repeats, and new words keep turning up.

Words follow Zipf's law over a lexicon of three million: GPT-2's whole words in the order of their
ids, then numbers and compounds that take several tokens. One document in twenty is in other
scripts, and the modules of Python's standard library are mixed in, once each.
"""

import gzip
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

_LEXICON_WORDS = 3_000_000
_ENDINGS = np.array([" ", ", ", ". ", ".\n\n", "'s ", "-", ": ", '" ', ") "], object)
_ENDING_SHARES = [0.86, 0.055, 0.04, 0.012, 0.008, 0.01, 0.005, 0.005, 0.005]


def _tokens(name: str) -> list[str]:
    vocabulary = Tokenizer.from_pretrained(name).get_vocab()
    return sorted(vocabulary, key=vocabulary.__getitem__)


def _lexicons(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    tokens = [token for token in _tokens("openai-community/gpt2") if token.lstrip("Ġ").isascii()]
    words = np.array([t[1:] for t in tokens if t[0] == "Ġ" and t[1:].isalpha()], object)
    tails = np.array([t for t in tokens if t.isalpha() and t.islower() and t[0] != "Ġ"], object)
    rare = random.choice(words, _LEXICON_WORDS) + random.choice(tails, _LEXICON_WORDS)
    rare[::10] = random.integers(0, 10**6, len(rare[::10])).astype(str)
    pieces = (token.lstrip("▁") for token in _tokens("FacebookAI/xlm-roberta-base"))
    foreign = np.array([piece for piece in pieces if not piece.isascii()], object)
    return np.concatenate([words, rare]), foreign


def _zipf(size: int, exponent: float) -> np.ndarray:
    weights = np.cumsum(np.arange(3, size + 3) ** -exponent)
    return weights / weights[-1]


def documents(seed: int) -> Iterator[str]:
    random = np.random.default_rng(seed)
    lexicons = [(words, _zipf(len(words), 1.15)) for words in _lexicons(np.random.default_rng(0))]
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    while True:
        if modules and random.random() < 0.02:
            yield modules.pop().read_text("utf-8", "replace") or "pass"
            continue
        words, shares = lexicons[int(random.random() < 0.05)]
        length = 5 + int(random.lognormal(6, 1))
        parts = np.empty((length, 2), object)
        parts[:, 0] = words[np.searchsorted(shares, random.random(length))]
        parts[:, 1] = random.choice(_ENDINGS, length, p=_ENDING_SHARES)
        yield "".join(parts.ravel())


def write_corpus(path: Path, megabytes: int, seed: int = 0) -> Path:
    """Write JSON Lines, unless an earlier run has."""
    if not path.exists():
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            for number, text in enumerate(documents(seed)):
                record = json.dumps({"id": number, "text": text}, ensure_ascii=False)
                file.write(f"{record}\n".encode())
                if file.tell() >= megabytes * 10**6:
                    break
        partial.rename(path)
    return path


def write_packed(plain: Path) -> list[Path]:
    """Write the same documents as gzip, as a JSON array and as Arrow, unless an earlier run has."""

    def as_arrow(lines: list[bytes]) -> bytes:
        table = pa.table({"text": [json.loads(line)["text"] for line in lines]})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)
        return sink.getvalue().to_pybytes()

    packers = {
        plain.with_suffix(".jsonl.gz"): lambda lines: gzip.compress(b"".join(lines), 6),
        plain.with_suffix(".json"): lambda lines: b"[%b]" % b",".join(lines),
        plain.with_suffix(".arrow"): as_arrow,
    }
    for path, pack in packers.items():
        if not path.exists():
            partial = plain.with_suffix(".partial")
            partial.write_bytes(pack(plain.read_bytes().splitlines(keepends=True)))
            partial.rename(path)
    return list(packers)
