import pytest

from tests.loader.support import counting


@pytest.fixture
def data(tmp_path):
    return counting(tmp_path / "data" / "d", 50)
