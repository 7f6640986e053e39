import asyncio
from types import SimpleNamespace

from shardmill_workers.pipeline import written
from tests.support.jobs import in_loop


@in_loop
async def test_one_slow_check_of_the_lease_serves_all_who_waited_for_it(monkeypatch):
    clock, checks = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(written, "time", SimpleNamespace(time=lambda: clock.now))

    async def verify():
        checks.append(clock.now)
        await asyncio.sleep(0)
        clock.now += 2 * written.TRUST_SECONDS

    guard = written.TaskGuard(SimpleNamespace(token="slow", verify=verify), syncs_disk=False)
    await asyncio.gather(*(guard.permit(f"s3://bucket/{number}") for number in range(8)))
    assert len(checks) == 1
    await guard.permit("s3://bucket/later")
    assert len(checks) == 2
