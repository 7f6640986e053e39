from functools import cache

import pytest

from tests.crash.workloads import make_workload


@pytest.fixture(scope="session")
def workloads(tmp_path_factory):
    """Returns the workload of a name, rehearsed on local files or on an S3 service."""
    inputs = tmp_path_factory.mktemp("inputs")

    @cache
    def made(name):
        return make_workload(name, inputs / name)

    @cache
    def rehearsed(name, service):
        return made(name).rehearsed(service.new_bucket() if service else inputs / f"{name}-out")

    return rehearsed
