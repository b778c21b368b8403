import pytest

from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.serve_app.api.client import serving


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
async def api(engine):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        yield api
