"""Keeps every test away from real clouds, and lends it blob stores on loopback."""

import signal
from contextlib import ExitStack

import pytest

from tests.support import services, suites

pytest.register_assert_rewrite("tests.engines.conformance", "tests.pipeline.trees")


def pytest_configure(config):
    config.pluginmanager.register(suites)
    # A shell's `&` ignores SIGINT, and so would every command that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stack = ExitStack()
    stack.enter_context(services.hermetic_cloud())
    config.add_cleanup(stack.close)


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and services.services_required():
        report.outcome = "failed"
        report.longrepr = f"SHARDMILL_REQUIRE_SERVICES=1 allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _running(service):
    try:
        with service as started:
            yield started
    except services.MissingServiceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def s3_service():
    """MinIO, or moto where it is not installed."""
    yield from _running(services.s3())


@pytest.fixture(scope="session")
def azure_service():
    yield from _running(services.azurite())


@pytest.fixture
def s3_url(s3_service):
    """An empty bucket, which this process and those that it now starts can reach."""
    with services.environment(s3_service.variables()):
        yield s3_service.new_bucket()


@pytest.fixture
def minio_url(request):
    """As `s3_url`, for tests that moto will not do for."""
    services.require_program("minio")
    return request.getfixturevalue("s3_url")


@pytest.fixture
def azure_url(azure_service):
    with services.environment(azure_service.variables()):
        yield azure_service.new_bucket()


@pytest.fixture(scope="session")
def gcs_service():
    from tests.support.gcs import gcs

    yield from _running(gcs())


@pytest.fixture
def gcs_url(gcs_service):
    with services.environment(gcs_service.variables()):
        yield gcs_service.new_bucket()
    gcs_service.reset()


@pytest.fixture(params=["local", "s3", "azure"])
def store_url(request, tmp_path_factory):
    """An empty folder on each kind of store in turn."""
    if request.param == "local":
        return str(tmp_path_factory.mktemp("store"))
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def hub(tmp_path_factory):
    """An empty mock of the Hugging Face hub, in the real one's place."""
    from tests.support import hub

    with hub.hub(tmp_path_factory.mktemp("hub-home")) as mock:
        yield mock
