import pytest

from tests.support.daemon import Daemon
from tests.support.scripted import MAIN


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Shared by a module's tests, so each takes destinations of its own."""
    with Daemon(tmp_path_factory.mktemp("daemon"), module=MAIN) as started:
        yield started


@pytest.fixture
def name(tmp_path):
    """A name that no other test uses."""
    return tmp_path.name
