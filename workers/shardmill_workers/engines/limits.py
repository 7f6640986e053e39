"""How many workers this process may keep busy: the container's limits, not the host's size.

proclimits would add 20 ms to every start, and ignores `memory.high`. loky is as slow, knows no
memory limit, and misses nested cgroups such as Slurm's.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardmill_workers.sizes import MIB
from shardmill_workers.storage.mounts import mounts

WORKER_BYTES = 256 * MIB


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in the v2 hierarchy and in a controller's v1 one."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    entries = (line.split(":", 2) for line in lines)
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for mount in mounts(f"{root}/proc/self/mountinfo"):
        is_v1 = mount.kind == "cgroup" and controller in mount.options
        if (is_v1 or mount.kind == "cgroup2") and (own := paths.get(controller if is_v1 else "")):
            # A container often has only its own part of the hierarchy mounted.
            below = own.relative_to(mount.root) if own.is_relative_to(mount.root) else Path()
            yield from (root / mount.point.lstrip("/") / level for level in (below, *below.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty if a file is missing or says that there is no limit."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (group / name).read_text().split()]
        if all(number > 0 for number in numbers):
            return numbers
    return []


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0))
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
