import pytest

from gemma_engine.kernels import runnable_variants
from gemma_engine.kernels.pool import arrange_threads
from gemma_engine.ops.native import NativeOps
from gemma_engine.types import Seat


@pytest.fixture(params=runnable_variants())
def native(request):
    ops = NativeOps(request.param)
    arrange_threads(ops.name, [Seat()] * 2)
    return ops
