"""The kernels of an audio tower, for every instruction set that this CPU has."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemma_engine.ops.reference import ReferenceOps
from tests.gemma_engine.ops.inputs import normal

ROWS = 40
OPS = {
    "log_mel": lambda ops, rows: ops.log_mel(normal(ROWS, 512), normal(257, 32) ** 2, rows, floor=0.001),
    "convolve": lambda ops, rows: ops.convolve(normal(ROWS, 48), normal(5, 48), rows),
    "attend_nearby": lambda ops, rows: ops.attend_nearby(
        normal(ROWS, 3 * 96), normal(12, 96), rows, heads=3, cap=5
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_each_matches_its_reference_and_later_rows_change_no_earlier_one(native, name):
    whole = np.asarray(OPS[name](native, ROWS))
    assert_allclose(whole, OPS[name](ReferenceOps(), ROWS), atol=2e-5)
    assert_array_equal(np.asarray(OPS[name](native, 7))[:7], whole[:7])


def test_a_tone_has_one_frequency_and_the_others_stay_at_the_floor(native):
    tone = np.float32([[1, 0, -1, 0] * 8])  # eight turns in 32 samples
    expected = np.log(0.001 + 16 * (np.arange(16) == 8))
    assert_allclose(native.log_mel(tone, np.eye(17, 16, dtype=np.float32), 1, floor=0.001)[0], expected, 1e-6)
