import asyncio

import pytest

from tests.ray.isolation import is_isolated


@pytest.fixture(scope="session", autouse=True)
def _only_in_isolation():
    assert is_isolated(), "these start Ray: run them through tests/ray/test_ray.py"


@pytest.fixture(scope="module")
def wait():
    with asyncio.Runner() as runner:
        yield lambda awaitable: runner.run(asyncio.wait_for(awaitable, 180))
