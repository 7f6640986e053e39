import pytest

from tests.support.postgres import postgres
from tests.support.services import MissingServiceError


@pytest.fixture(scope="session")
def postgres_server():
    try:
        with postgres() as server:
            yield server
    except MissingServiceError as error:
        pytest.skip(str(error))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def pooled_url(postgres_server):
    """An empty database behind PgBouncer."""
    with postgres_server.pooled(postgres_server.new_database()) as url:
        yield url
