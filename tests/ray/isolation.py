"""Runs a command where Ray can reach nothing but loopback, and can leave no process behind."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]

_UNSHARE = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(["--map-root-user"] if os.geteuid() else []),
    # The shell stays, as the first process, to collect orphans.
    *("sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"; exit $?', "sh"),
]


def can_isolate():
    return bool(shutil.which("unshare")) and (
        subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode == 0
    )


def is_isolated():
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    return not has_routes and "RAY_USAGE_STATS_REPORT_URL" in os.environ


@contextmanager
def isolated(command):
    """Yield the arguments for `subprocess.run` that run `command` in isolation."""
    # Directly under /tmp, because the path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        variables = {
            "HOME": home,
            "PYTHONPATH": str(REPOSITORY),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        yield {"args": [*_UNSHARE, *command], "env": inherited | variables, "cwd": REPOSITORY}


def run_isolated(command):
    with isolated(command) as arguments:
        return subprocess.run(**arguments, check=False).returncode


if __name__ == "__main__":
    sys.exit(run_isolated(sys.argv[1:]))
