"""Runs commands in turn, so that a change in the machine's speed falls on all of them."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.machine import warm
from benchmarks.harness.usage import PeakMemory, cpu_seconds

SHARDMILL = (sys.executable, "-m", "shardmill")


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[object] | str
    """The arguments, or one line for the shell."""
    check: Callable[[str], object]
    """Given the standard output after every run, untimed. Raises if the result is wrong."""
    outputs: Sequence[Path] = ()
    """Files or folders to remove before every run, and after its check."""
    before: Callable[[], object] | None = None
    """Called before every run, untimed."""
    env: Mapping[str, str] = field(default_factory=dict)
    servers: Sequence[int] = ()
    """The ids of processes that work for the command; their CPU time and memory count too."""


@dataclass
class Measurement:
    name: str
    seconds: list[float] = field(default_factory=list)
    """One for each round, from the command's start to the end of a `sync` after it."""
    cpu_seconds: list[float] = field(default_factory=list)
    stdout: list[str] = field(default_factory=list)
    peak_rss_mb: float = 0.0
    peak_pss_mb: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def ratios_to(self, other: "Measurement") -> list[float]:
        """This time over the other's, round by round."""
        return [ours / theirs for ours, theirs in zip(self.seconds, other.seconds, strict=True)]


def compare(
    contenders: Sequence[Contender],
    rounds: int = 3,
    *,
    warm_up: bool = True,
    source: Path | None = None,
) -> dict[str, Measurement]:
    """Measure each contender once a round. SHARDMILL_BENCH_ROUNDS overrides `rounds`.

    Sampling memory costs CPU time, so it is done in the untimed warm-up round, if there is one.
    `source` is a folder to `warm` before every run.
    """
    rounds = int(os.environ.get("SHARDMILL_BENCH_ROUNDS", rounds))
    results = {contender.name: Measurement(contender.name) for contender in contenders}
    for number in range(-warm_up, rounds):
        for contender in contenders if number % 2 else reversed(contenders):
            timed = number >= 0
            _prepare(contender, source)
            _run(contender, results[contender.name], timed=timed, sampled=not (warm_up and timed))
    return results


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _prepare(contender: Contender, source: Path | None) -> None:
    _remove(contender.outputs)
    if contender.before:
        contender.before()
    os.sync()
    if source:
        warm(source)


def _run(contender: Contender, result: Measurement, *, timed: bool, sampled: bool) -> None:
    command = contender.command
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        servers_before, started = cpu_seconds(contender.servers), time.perf_counter()
        process = subprocess.Popen(
            ["sh", "-c", command] if isinstance(command, str) else [str(part) for part in command],
            # An installed copy has its bytecode, so a checkout may keep it too.
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **contender.env},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
        )
        memory = PeakMemory([process.pid, *contender.servers], is_timed=timed)
        with memory if sampled else nullcontext():
            _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        os.sync()
        seconds = time.perf_counter() - started
        cpu = usage.ru_utime + usage.ru_stime + cpu_seconds(contender.servers) - servers_before
        out.seek(0)
        errors.seek(0)
        stdout, stderr = (file.read().decode(errors="replace") for file in (out, errors))
    if process.returncode:
        raise RuntimeError(
            f"{contender.name} exited with {process.returncode}:\n{stdout[-2000:]}{stderr[-4000:]}"
        )
    if contender.check(stdout) is False:
        raise RuntimeError(f"{contender.name} gave a wrong result")
    _remove(contender.outputs)
    print(f"  {contender.name}: {seconds:.2f} s{'' if timed else ' (warm-up)'}", file=sys.stderr)
    result.peak_rss_mb = max(result.peak_rss_mb, memory.rss / 1e6)
    result.peak_pss_mb = max(result.peak_pss_mb, memory.pss / 1e6)
    if timed:
        result.seconds.append(seconds)
        result.cpu_seconds.append(cpu)
        result.stdout.append(stdout)
