"""`shardmill preprocess` against datatrove and `tokenizers`, shuffled, and at ten times the size.

python -m benchmarks.preprocess [datatrove] [tokenizers] [shuffle] [packed] [memory]
"""

import hashlib
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import (
    SHARDMILL,
    Contender,
    compare,
    data_folder,
    peer_python,
    report,
    scratch_folder,
    spread,
)
from benchmarks.preprocess_support.corpus import write_corpus, write_packed

GPT2 = "openai-community/gpt2"
DTYPES = {
    GPT2: "uint16",
    "HuggingFaceTB/SmolLM2-135M": "uint16",
    "google-bert/bert-base-uncased": "uint16",
    "FacebookAI/xlm-roberta-base": "int32",
}
MEGABYTES = 200
PEERS = Path(__file__).with_name("preprocess_support")


def corpus() -> Path:
    return write_corpus(data_folder("corpus") / f"{MEGABYTES}MB.jsonl", MEGABYTES)


def tokenizer_file(name: str) -> Path:
    """Fetched beforehand, so that no contender waits for the network."""
    folder = snapshot_download(name, allow_patterns=["tokenizer*.json", "config.json"])
    return Path(folder, "tokenizer.json")


def same_tokens(folder: Path) -> Callable[[str], bool]:
    """Every run must write the .bin that the first did."""
    digests = set()

    def check(_stdout: str) -> bool:
        (path,) = folder.glob("*.bin")
        with path.open("rb") as file:
            digests.add(hashlib.file_digest(file, "sha256").digest())
        return len(digests) == 1

    return check


def preprocess(sources: list[Path], out: Path, tokenizer: str, *flags: object) -> list[object]:
    definition = tokenizer_file(tokenizer)
    return [*SHARDMILL, "preprocess", *sources, out / "c", "--tokenizer", definition, *flags]


def against_datatrove(out: Path) -> None:
    python = peer_python("datatrove", "datatrove==0.10.1", "tokenizers<1", "orjson", "regex")
    source, check = corpus(), same_tokens(out)
    peer = [python, PEERS / "with_datatrove.py", source, tokenizer_file(GPT2), out]
    ours = preprocess([source], out, GPT2, "--append-eod")
    contenders = [
        Contender("shardmill", ours, check, [out]),
        Contender("datatrove", peer, check, [out]),
    ]
    results = compare(contenders, warm_up=False)
    report(f"{MEGABYTES} MB, GPT-2", results, baseline="shardmill")
    seconds = [result.cpu_seconds for result in results.values()]
    rates = [MEGABYTES / statistics.median(rounds) for rounds in seconds]
    ratios = [theirs / own for own, theirs in zip(*seconds, strict=True)]
    print(f"{rates[0]:.1f} MB a CPU second against {rates[1]:.2f}: {spread(ratios)} times.\n")


def against_tokenizers(out: Path) -> None:
    source = corpus()
    for name, dtype in DTYPES.items():
        peer = [sys.executable, PEERS / "with_tokenizers.py", source, tokenizer_file(name), out]
        check = same_tokens(out)
        contenders = [
            Contender("shardmill", preprocess([source], out, name), check, [out]),
            Contender("tokenizers", [*peer, dtype], check, [out]),
        ]
        results = compare(contenders, 1, warm_up=False)
        report(f"{MEGABYTES} MB, {name}", results, baseline="tokenizers")


def in_both_orders(out: Path, sources: list[Path], rounds: int) -> None:
    counts = set()

    def check(stdout: str) -> bool:
        result = json.loads(stdout)["result"]
        counts.add((result["documents"], result["tokens"]))
        return len(counts) == 1

    command = preprocess(sources, out, GPT2, "--append-eod", "--json", "--workers", 2)
    contenders = [
        Contender("in order", command, check, [out]),
        Contender("shuffled", [*command, "--shuffle"], check, [out]),
    ]
    results = compare(contenders, rounds, warm_up=rounds > 1)
    report(f"{len(sources) * MEGABYTES:,} MB, GPT-2, 2 workers", results, baseline="in order")
    ratios = results["shuffled"].ratios_to(results["in order"])
    print(f"Shuffled: {spread(ratios)} times as long.\n")


def packed(out: Path) -> None:
    """One large file of each kind that a single worker must read."""
    plain, check = corpus(), same_tokens(out)
    contenders = [
        Contender(source.name, preprocess([source], out, GPT2), check, [out])
        for source in (plain, *write_packed(plain))
    ]
    results = compare(contenders)
    report("One file, GPT-2", results, baseline=plain.name)
    ratios = results[f"{plain.name}.gz"].ratios_to(results[plain.name])
    print(f"gzip: {spread(ratios)} times as long as the plain file.\n")


def memory(out: Path) -> None:
    """The corpus ten times over. Once is enough to fill the engine's cache of words."""
    in_both_orders(out, [corpus()] * 10, 1)
    print("The peak is that of all three processes.\n")


PARTS = {
    "datatrove": against_datatrove,
    "tokenizers": against_tokenizers,
    "shuffle": lambda out: in_both_orders(out, [corpus()], 3),
    "packed": packed,
    "memory": memory,
}

if __name__ == "__main__":
    with scratch_folder() as scratch:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](scratch / "out")
