"""How many workers there are by default, and how jobs share them."""

import asyncio
import os

import pytest

from shardmill_workers.engines.limits import default_workers
from shardmill_workers.engines.slots import FairSlots
from shardmill_workers.sizes import GIB, MIB
from tests.support.files import write_tree
from tests.support.jobs import in_loop

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "proc/self/mountinfo": (
        "31 20 0:27 /docker/1 /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 20 0:28 /docker/1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    ),
}


@pytest.mark.parametrize(
    ("layout", "limits", "workers"),
    [
        ({}, {}, 6),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 6),
        (V2, {"pod/box/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/box/cpu.max": "400000 100000", "pod/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/memory.max": 512 * MIB}, 2),
        (V2, {"pod/box/memory.max": 100 * MIB}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": 200_000, "cpu/cpu.cfs_period_us": 100_000}, 2),
        (V1, {"memory/memory.limit_in_bytes": GIB}, 4),
    ],
)
def test_the_default_follows_affinity_and_cgroups(tmp_path, monkeypatch, layout, limits, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: set(range(6)))
    files = {**layout, **{f"sys/fs/cgroup/{name}": value for name, value in limits.items()}}
    write_tree(tmp_path, {name: str(text).encode() for name, text in files.items()})
    assert default_workers(tmp_path) == workers


async def order_of_service(slots, wanted):
    served = []

    async def task(job, priority):
        async with slots.held(job, priority):
            served.append(job)
            await asyncio.sleep(0)

    await asyncio.gather(*(task(*each) for each in wanted))
    return "".join(served)


@in_loop
async def test_jobs_take_turns_however_many_tasks_one_has_queued():
    assert await order_of_service(FairSlots(1), [("a", 0)] * 5 + [("b", 0)] * 2) == "ababaaa"


@in_loop
async def test_a_higher_priority_goes_first():
    assert await order_of_service(FairSlots(1), [("a", 0)] * 3 + [("b", 5)] * 3) == "abbbaa"


@in_loop
async def test_a_waiter_that_is_cancelled_keeps_no_slot():
    slots = FairSlots(1)
    async with slots.held("a", 0):
        waiter = asyncio.ensure_future(order_of_service(slots, [("b", 0)]))
        await asyncio.sleep(0.01)
    waiter.cancel()
    assert await asyncio.wait_for(order_of_service(slots, [("c", 0)]), 60) == "c"
