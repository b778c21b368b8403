import pytest

from tests.api.client import serving
from tests.fake_engine import FakeEngine, fake_pool


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
async def api(engine):
    async with fake_pool(engine) as (pool, _), serving(pool) as api:
        yield api
