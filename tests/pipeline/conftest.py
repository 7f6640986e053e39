import pytest

from tests.pipeline.trees import NEW
from tests.support.files import write_tree
from tests.support.toy import Script


@pytest.fixture
def source(tmp_path):
    write_tree(tmp_path / "source", NEW)
    return f"{tmp_path}/source"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "script")


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path_factory):
    """As `store_url`, for tests that need only one blob store."""
    if request.param == "local":
        return str(tmp_path_factory.mktemp("store"))
    return request.getfixturevalue("s3_url")


@pytest.fixture(params=["local", "s3", "azure", "gcs"])
def any_store(request, tmp_path_factory):
    if request.param == "local":
        return str(tmp_path_factory.mktemp("store"))
    return request.getfixturevalue(f"{request.param}_url")
