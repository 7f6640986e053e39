"""Runs the named benchmarks, or all of them, each in a process of its own."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import hardware

_FOLDER = Path(__file__).parent


def _available() -> list[str]:
    # Read, not imported: a benchmark's peer may not be installed.
    return sorted(
        file.stem
        for file in _FOLDER.glob("[!_]*.py")
        if re.search(r'^if __name__ == "__main__":', file.read_text(), re.MULTILINE)
    )


def main() -> int:
    available = _available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(available))
    names = parser.parse_args().names or available
    if unknown := [name for name in names if name not in available]:
        parser.error(f"no benchmark named {unknown[0]}; choose from {', '.join(available)}")
    print(f"Hardware: {hardware()}")
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, cwd=_FOLDER.parent, check=False).returncode:
            failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
