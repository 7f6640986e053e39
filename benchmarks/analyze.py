"""`shardmill analyze` against DeepSpeed's DistributedDataAnalyzer and a plain numpy script.

python -m benchmarks.analyze [deepspeed] [numpy] [memory]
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


def measure(samples: int, peer: str, peer_name: str, rounds: int) -> list[float]:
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
        results = compare(contenders, rounds)
    report(f"{samples:,} samples of {LENGTH} tokens", results, baseline=peer_name)
    return results["shardmill analyze"].ratios_to(results[peer_name])


def peak_bytes(seq_len: int) -> float:
    """Shorter windows make more samples of the same tokens."""
    with scratch_folder() as scratch:
        command = [*SHARDMILL, "analyze", token_dataset(1_000_000, LENGTH), scratch / "out"]
        command += ["--metrics", "vocab_rarity", "--seq-len", seq_len]
        run = Contender(
            f"--seq-len {seq_len}", command, lambda out: "Analyzed" in out, [scratch / "out"]
        )
        return compare([run], 1, warm_up=False)[run.name].peak_pss_mb * 1e6


def main(parts: list[str]) -> None:
    if "deepspeed" in parts:
        ratios = measure(1_000_000, "with_deepspeed", "DistributedDataAnalyzer", 1)
        print(f"\n{spread([1 / ratio for ratio in ratios], 1)} times as fast.\n")
    if "numpy" in parts:
        ratios = measure(10_000_000, "with_numpy", "numpy script", 3)
        print(f"\n{spread(ratios)} times the script's time.\n")
    if "memory" in parts:
        fewer, more = peak_bytes(4), peak_bytes(2)
        print(
            f"Peak PSS: {fewer / 1e6:.0f} and {more / 1e6:.0f} MB, for 32 and 64 million samples."
        )
        print(f"That is {(more - fewer) / 32e6:.1f} bytes for each further sample.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["deepspeed", "numpy", "memory"])
