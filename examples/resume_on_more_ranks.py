"""Preprocess a corpus, train on 2 ranks, kill the run, convert it, and resume on 3.

    python examples/resume_on_more_ranks.py [FOLDER] [--format universal|zero]

Exits with 1 unless the batches, and within rounding the losses, are those of an unbroken run.
Needs DeepSpeed, but no GPU and no network.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers import ByteLevelBPETokenizer

VOCAB_SIZE = 512
SAVED, KILLED, LAST = 8, 11, 15
ROUNDING = 1e-5

Steps = dict[int, dict[str, Any]]


def shardmill(*arguments: object) -> None:
    words = list(map(str, arguments))
    print("\n$ shardmill", *words, flush=True)
    subprocess.run([sys.executable, "-m", "shardmill", *words], check=True)


def preprocess(folder: Path) -> Path:
    """The corpus is the language reference that comes with Python."""
    corpus, tokenizer_file = folder / "corpus.jsonl", folder / "tokenizer.json"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        topics.values(), VOCAB_SIZE, show_progress=False, special_tokens=["<eod>"]
    )
    tokenizer.save(str(tokenizer_file))
    flags = "--tokenizer", tokenizer_file, "--append-eod", "--eod-token", "<eod>"
    shardmill("preprocess", corpus, folder / "corpus", *flags)
    return folder / "corpus_text_document"


def train(
    data: Path, run: Path, ranks: int, *flags: object, kill_after: int | None = None
) -> Steps:
    """Do what torchrun does, and return the steps that rank 0 reports."""
    command = [sys.executable, Path(__file__).with_name("train.py"), data, run, *flags]
    command += ["--steps", LAST, "--save-every", SAVED, "--vocab-size", VOCAB_SIZE]
    command += ["--rendezvous", (run.parent / f".rendezvous-{uuid.uuid4().hex}").as_uri()]
    command += ["--hang-after", kill_after] if kill_after else []
    steps: Steps = {}
    with ExitStack() as stack:
        # The ranks share one pipe, so that a failure of any is seen.
        reading, writing = os.pipe()
        output, processes, log = stack.enter_context(open(reading)), [], []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            env = {**os.environ, **place, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(map(str, command), env=env, stdout=writing, stderr=writing)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        os.close(writing)
        for line in output:
            log.append(line)
            if line.startswith('{"step"'):
                report = json.JSONDecoder().raw_decode(line)[0]
                steps[report["step"]] = report
            if kill_after in steps:
                return steps  # leaving the block sends every rank SIGKILL
            if any(process.poll() for process in processes):
                break
        if LAST not in steps or any(process.wait() for process in processes):
            sys.exit(f"Training failed:\n{''.join(log[-60:])}")
    return steps


def compare(unbroken: Steps, killed: Steps, resumed: Steps) -> bool:
    print("\nstep  ranks  batch         loss      unbroken run")
    same = list(resumed) == list(range(SAVED + 1, LAST + 1))
    for ranks, steps in ((2, killed), (3, resumed)):
        for step, found in steps.items():
            wanted = unbroken[step]
            close = math.isclose(found["loss"], wanted["loss"], rel_tol=ROUNDING)
            same &= close and found["batch"] == wanted["batch"]
            print(
                f"{step:>4}  {ranks:>5}  {found['batch']}  {found['loss']:.6f}  "
                f"{wanted['batch']}  {wanted['loss']:.6f}"
            )
    return same


def main(folder: Path, target: str) -> None:
    data, run = preprocess(folder), folder / "run"
    print(f"\nTraining {LAST} steps on 2 ranks, unbroken.", flush=True)
    unbroken = train(data, folder / "unbroken", 2, "--micro-batch-size", 3)
    print(f"Training again: saved at step {SAVED}, killed at step {KILLED}.", flush=True)
    killed = train(data, run, 2, "--micro-batch-size", 3, kill_after=KILLED)
    universal = target == "universal"
    layout = [] if universal else ["--dp", 3, "--set-latest"]
    shardmill("convert", run, run / f"global_step{SAVED}_{target}", "--format", target, *layout)
    print("\nResuming on 3 ranks, with another micro-batch size.", flush=True)
    resumed = train(data, run, 3, "--micro-batch-size", 2, *["--universal"] * universal)
    if not compare(unbroken, killed, resumed):
        sys.exit("\nThe resumed run differs from the unbroken one.")
    print("\nThe resumed run has the batches and the losses of the unbroken one.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="an empty folder to keep the files in")
    parser.add_argument("--format", choices=("universal", "zero"), default="universal")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"{folder} is not empty")
        main(folder, options.format)
