import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

LIVE = Path(__file__).parents[1] / "live"


class Live:
    """Real frameworks, on CPU."""

    def __init__(self, process, log):
        self._process, self._log = process, log
        self._made = {}

    def run(self, script, *arguments, ranks=0):
        """Return the script's output, and whether it succeeded."""
        self._log.write_text("")
        job = {"script": script, "arguments": list(map(str, arguments)), "log": str(self._log)}
        print(json.dumps({**job, "ranks": ranks}), file=self._process.stdin, flush=True)
        status = next(line for line in self._process.stdout if line.startswith("STATUS"))
        return self._log.read_text(), status.split()[1] == "0"

    def answer(self, label, script, *arguments, ranks=0):
        output, _ = self.run(script, *arguments, ranks=ranks)
        lines = [line for line in output.splitlines() if line.startswith(label)]
        assert lines, output[-6000:]
        return json.loads(lines[-1].removeprefix(label))

    def save(self, folder, *options):
        output, succeeded = self.run("make_checkpoint", "save", folder, *options)
        assert succeeded, output[-6000:]
        return folder / "checkpoint"

    def made(self, script, *options, verb=()):
        """The folder of a case that is made once, and that no test may change."""
        if (key := (script, *map(str, options))) not in self._made:
            folder = self._log.with_name(f"case{len(self._made)}")
            output, succeeded = self.run(script, *verb, folder, *options)
            assert succeeded, output[-6000:]
            self._made[key] = folder
        return self._made[key]

    def judge(self, verb, case_folder, converted, *options):
        return self.answer("RESULT", "judge", verb, case_folder, converted, *options)

    def resume(self, case_folder, converted, *options):
        return self.answer("RESULT", "make_checkpoint", "resume", case_folder, converted, *options)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def _launched(tmp_path_factory):
    with subprocess.Popen(
        [sys.executable, LIVE / "launcher.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        yield Live(process, tmp_path_factory.mktemp("live") / "log")
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def live(tmp_path_factory):
    yield from _launched(tmp_path_factory)


@pytest.fixture(scope="session")
def live_megatron(tmp_path_factory):
    """Importing Megatron changes torch, so it has a launcher to itself."""
    yield from _launched(tmp_path_factory)
