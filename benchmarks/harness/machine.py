"""The machine that benchmarks run on, and their folders on it."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


def data_folder(name: str = "") -> Path:
    """A folder that outlives the run, for inputs that are slow to make."""
    default = Path(__file__).parents[2] / ".bench"
    folder = Path(os.environ.get("SHARDMILL_BENCH_DIR", default)).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder on the same disk as the inputs."""
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=data_folder()) as folder:
        yield Path(folder)


def peer_python(name: str, *requirements: str) -> Path:
    """The interpreter of a virtual environment that holds a peer, made on first use."""
    folder = data_folder(f"venv-{name}")
    python, stamp, wanted = folder / "bin/python", folder / "requirements", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(wanted)
    return python


def warm(source: Path) -> None:
    """Copy a folder and drop the copy unwritten: the source is then cached, and free memory warm.

    A virtual machine may hand free pages back to its host within seconds. `cp` then takes up to
    twice as long, depending on what ran just before it.
    """
    with scratch_folder() as folder:
        subprocess.run(["cp", "-r", source, folder], check=True)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    folder = data_folder()
    mount = max(
        (m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)),
        key=lambda mount: len(mount.mountpoint),
        default=None,
    )
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{mount.fstype if mount else 'an unknown file system'}, "
        f"Python {platform.python_version()}"
    )
