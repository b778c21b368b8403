import pytest

from gemma_engine.kernels import runnable_variants
from gemma_engine.ops.native import NativeOps


@pytest.fixture(params=runnable_variants())
def native(request):
    ops = NativeOps(request.param)
    ops.set_threads(2)
    return ops
