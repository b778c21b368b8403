import pytest

from tests.api.client import serving
from tests.fake_engine import FakeEngine, fake_dispatcher


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
async def api(engine):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        yield api
