"""`shardmill analyze` against DeepSpeed's DistributedDataAnalyzer and a plain numpy script.

python -m benchmarks.analyze [deepspeed] [numpy]
"""

import hashlib
import sys
from pathlib import Path

from benchmarks._tokens import PAD_ID, VOCABULARY, token_dataset
from benchmarks.harness import SHARDMILL, Contender, compare, report, scratch_folder, spread

LENGTH = 128
FILES = 10


def digests(folder: Path) -> dict[str, str]:
    found = {}
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def measure(samples: int, peer: str, peer_name: str, rounds: int, warm_up: bool) -> list[float]:
    """Return shardmill's times over the peer's. Every run must write the same bytes."""
    prefix = token_dataset(samples, LENGTH)
    written: list[dict[str, str]] = []
    with scratch_folder() as scratch:
        out = scratch / "out"

        def check(_stdout: str) -> bool:
            written.append(digests(out))
            return len(written[-1]) == FILES and written[-1] == written[0]

        ours = [*SHARDMILL, "analyze", prefix, out, "--metrics", "total_vocab_freq,vocab_rarity"]
        ours += ["--pad-id", PAD_ID, "--vocab-size", VOCABULARY]
        theirs = [sys.executable, "-m", f"benchmarks.analyze_peers.{peer}"]
        contenders = [
            Contender("shardmill analyze", ours, check, [out]),
            Contender(peer_name, [*theirs, prefix, LENGTH, VOCABULARY, out], check, [out]),
        ]
        results = compare(contenders, rounds, warm_up=warm_up)
    report(f"{samples:,} samples of {LENGTH} tokens", results, baseline=peer_name)
    return results["shardmill analyze"].ratios_to(results[peer_name])


def main(parts: list[str]) -> None:
    if "deepspeed" in parts:
        ratios = measure(1_000_000, "with_deepspeed", "DistributedDataAnalyzer", 1, warm_up=True)
        print(f"\n{spread([1 / ratio for ratio in ratios], 1)} times as fast; the target is 30.\n")
    if "numpy" in parts:
        ratios = measure(10_000_000, "with_numpy", "numpy script", 3, warm_up=True)
        print(f"\n{spread(ratios)} times the script's time; the target is at most 1.5.\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["deepspeed", "numpy"])
