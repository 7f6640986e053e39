"""The manual's pages, and a reader who runs a page's code exactly as it is written."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def _bash(code):
    """With this environment's `shardmill` and `python`, as after its `activate`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", code],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


class Reader:
    """Each block is chosen by a piece of its text, and runs in the working folder."""

    def __init__(self, page):
        self.unread = FENCED.findall((ROOT / page).read_text())
        self._names = {}

    def take(self, language, piece):
        found = [block for block in self.unread if block[0] == language and piece in block[1]]
        assert len(found) == 1, f"{len(found)} {language} blocks hold {piece!r}"
        self.unread.remove(found[0])
        return found[0][1]

    def cannot_run(self, piece, *, because):
        assert because
        self.take("sh", piece)

    def shell(self, piece, then=""):
        """Return the output. `then` runs in the same shell, to show the block's variables."""
        process = _bash(self.take("sh", piece) + then)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    @contextmanager
    def endless(self, piece):
        """Yield the running shell. It is stopped as by Ctrl-C."""
        with _bash(self.take("sh", piece)) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGINT)
                print(*process.communicate())

    def python(self, piece, **given):
        """Return the names that the page's blocks have so far, which start with `given`."""
        self._names |= given
        exec(self.take("python", piece), self._names)
        return self._names


@contextmanager
def reading(page):
    """No block of the page may be left out in silence."""
    yield (reader := Reader(page))
    assert not reader.unread, f"no test runs these blocks of {page}: {reader.unread}"
