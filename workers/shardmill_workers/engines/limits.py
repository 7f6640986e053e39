"""How many workers this process may keep busy: the container's limits, not the host's size."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardmill_workers.sizes import MIB

WORKER_BYTES = 256 * MIB


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in the v2 hierarchy and in a controller's v1 one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    paths = {names: path for _, names, path in (line.split(":", 2) for line in lines)}
    for mount in mounts:
        place, _, kind = (half.split() for half in mount.partition(" - "))
        if kind[:1] == ["cgroup2"]:
            path = paths.get("")
        elif kind[:1] == ["cgroup"] and controller in kind[-1].split(","):
            path = next((p for names, p in paths.items() if controller in names.split(",")), None)
        else:
            continue
        if path is not None:
            # A container often has only its own part of the hierarchy mounted.
            own = Path(path)
            below = own.relative_to(place[3]) if own.is_relative_to(place[3]) else Path()
            yield from (root / place[4].lstrip("/") / level for level in (below, *below.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty if a file is missing or says that there is no limit."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (group / name).read_text().split()]
        if all(number > 0 for number in numbers):
            return numbers
    return []


def usable_cpus(root: Path = Path("/")) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(share := _numbers(group, *names)) == 2:
                cpus = min(cpus, math.ceil(share[0] / share[1]))
    return cpus


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group, name)
    return min(limits)


def default_workers(root: Path = Path("/")) -> int:
    return max(1, min(usable_cpus(root), usable_memory(root) // WORKER_BYTES))
