"""Marks as `slow` whatever needs a service, a live framework or a download."""

import pytest

_SLOW_FIXTURES = {
    *("s3_service", "minio_url", "azure_service", "postgres_server", "browser"),
    *("live", "live_megatron", "hub_folder"),
}
_SLOW_PARAMETERS = {"s3", "minio", "azure", "blob", "postgres", "pgbouncer"}
"""A test that asks for its service only as it runs has one of these words in a parameter."""


def _needs_a_service(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = (word for value in values if isinstance(value, str) for word in value.split())
    return not (_SLOW_FIXTURES.isdisjoint(item.fixturenames) and _SLOW_PARAMETERS.isdisjoint(words))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_needs_a_service, items):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname in _SLOW_FIXTURES and request.config.option.markexpr == "not slow":
        pytest.fail(f"mark this test slow: the quick suite must do without {fixturedef.argname}")
