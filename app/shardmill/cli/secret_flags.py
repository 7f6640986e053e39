"""Keeps the secrets among a command's flags out of `ps`, which shows them to every account."""

import re
import sys
from contextlib import suppress

_FLAGS = ("--token", "--read-token", "--database-url", "--webhook", "--webhook-secret")
_ARGUMENT_BOUNDS = slice(45, 47)  # arg_start and arg_end of proc_pid_stat(5), after the name


def hide_secret_flags() -> None:
    """Overwrite their values where the kernel reads them. `sys.argv` is a copy, and stays.

    setproctitle would rename the process, and silently does nothing under `env -i`.
    """
    if not any(argument.partition("=")[0] in _FLAGS for argument in sys.argv):
        return
    values = re.compile(rb"(\0(?:%b)[=\0])([^\0]*)" % "|".join(_FLAGS).encode())
    with (
        suppress(OSError),
        open("/proc/self/stat", "rb") as status,
        open("/proc/self/mem", "r+b", buffering=0) as memory,
    ):
        start, end = map(int, status.read().rpartition(b")")[2].split()[_ARGUMENT_BOUNDS])
        memory.seek(start)
        hidden = values.sub(lambda flag: flag[1] + b"x" * len(flag[2]), memory.read(end - start))
        memory.seek(start)
        memory.write(hidden)
