import pytest

from gemma_engine import Engine
from tests.fake_engine import fake_dispatcher
from tests.serve_app.api.client import serving


@pytest.fixture(scope="package")
def tiny(tiny_model):
    return Engine.load(tiny_model("gemma-27b-like"), precision="q8")


@pytest.fixture(scope="package")
def gemma(test_models):
    return Engine.load(test_models / "gemma-3-270m-hf", max_batch=4, max_context=2048, bf16_dots=False)


@pytest.fixture
async def api(tiny):
    async with fake_dispatcher(tiny) as (dispatcher, _), serving(dispatcher) as api:
        yield api


@pytest.fixture
async def gemma_api(gemma):
    async with fake_dispatcher(gemma) as (dispatcher, _), serving(dispatcher) as api:
        yield api
