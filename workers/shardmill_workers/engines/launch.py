"""Starts a worker process: by a fork where that is safe, which saves starting Python again."""

import asyncio
import fcntl
import gc
import os
import signal
import socket
import stat
import sys
from contextlib import suppress

from shardmill_workers.engines import worker
from shardmill_workers.sizes import MIB

_LARGEST_FORK_BYTES = 64 * MIB
_STOPPING = (signal.SIGINT, signal.SIGTERM)


def is_fit_to_fork() -> bool:
    """Another thread's locks would stay locked in the child, and a large heap is dead weight."""
    with suppress(OSError), open("/proc/self/statm") as memory:
        resident = int(memory.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(os.listdir("/proc/self/task")) == 1 and resident < _LARGEST_FORK_BYTES
    return False


def launch(*, fork: bool) -> tuple[int, socket.socket]:
    """Return the worker's pid, and the socket that leads to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        # Above the standard streams, even if some of those are closed.
        descriptor = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 10)
    try:
        return (_fork if fork else _spawn)(descriptor), ours
    except OSError:
        ours.close()
        raise
    finally:
        os.close(descriptor)


def _spawn(descriptor: int) -> int:
    command = [sys.executable, "-P", "-m", worker.__name__, "3", str(os.getpid())]
    # The worker has this working folder, so a relative entry means the same there.
    path = os.pathsep.join(
        entry or os.curdir for entry in sys.path if os.path.exists(entry or os.curdir)
    )
    return os.posix_spawn(
        sys.executable,
        command,
        {**os.environ, "PYTHONPATH": path},
        file_actions=[(os.POSIX_SPAWN_DUP2, descriptor, 3)],
        setsigmask=_STOPPING,
    )


def _fork(descriptor: int) -> int:
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)
    try:
        if (pid := os.fork()) == 0:
            try:
                gc.freeze()  # collecting the parent's objects would copy their pages
                asyncio._set_running_loop(None)
                _drop_sockets(keep=descriptor)
                worker.serve(descriptor, parent)
            finally:
                os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _drop_sockets(keep: int) -> None:
    """A copy would keep the parent's connections open, those to other workers among them.

    Files stay, for a dataset that the caller has open.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            is_socket = stat.S_ISSOCK(os.fstat(descriptor).st_mode)
            if is_socket and descriptor > 2 and descriptor != keep:
                worker.drop(descriptor)
