"""The products that round activations in ways of their own: bf16 dots, and int8."""

import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from gemma_engine.loading.packing.panels import pack_matrix, unpack_bf16
from gemma_engine.ops.native import NativeOps
from gemma_engine.ops.unpacking import int8_turn, unpack
from tests.gemma_engine.ops.inputs import normal, stack


@pytest.fixture
def rounding(native):
    return NativeOps(native.name, bf16_dots=True)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_the_same_bits_for_any_number_of_rows(rounding, precision):
    x, weights = normal(260, 384), stack(3, 176, 384, precision)
    whole = np.asarray(rounding.linear(x, weights, 1, 260))
    for rows in (*range(19), 129):
        assert_array_equal(np.asarray(rounding.linear(x, weights, 1, rows))[:rows], whole[:rows])


def test_bf16_dots_give_the_bits_of_the_instruction(rounding):
    """By Intel's manual, VDPBF16PS adds the second product of a pair, and then the first."""
    x, weights = normal(20, 320), stack(1, 48, 320, "bf16")
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    rounded, matrix = x.astype(bfloat16).astype(np.float32), unpack_bf16(np.asarray(weights[0]))
    expected = np.zeros((20, 48), np.float32)
    for column in np.arange(320) ^ 1:
        expected += np.outer(rounded[:, column], matrix[:, column])
    tolerance = 1e-5 if rounding.name == "amx" else 0  # which adds in an order of its own
    assert_allclose(rounding.linear(x, weights, 0, 20), expected, rtol=0, atol=tolerance)
    assert_allclose(rounding.precise.linear(x, weights, 0, 20), x @ matrix.T, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7F800000], ids=["nan", "last nan", "infinity"])
def test_an_activation_that_is_not_finite_spoils_just_its_row(rounding, precision, bits):
    x = normal(3, 128)
    x.view(np.uint32)[1, 77] = bits
    is_finite = np.isfinite(rounding.linear(x, stack(1, 16, 128, precision), 0, 3))
    assert_array_equal(is_finite, [[True] * 16, [False] * 16, [True] * 16])


@pytest.mark.parametrize("kind", ["plain", "outliers", "offset"])
def test_int8_is_as_accurate_whatever_the_activations(native, kind):
    x, matrix = normal(40, 512), normal(64, 512)
    x[:, 3::128] *= 100 if kind == "outliers" else 1
    x += 10 if kind == "offset" else 0
    weights = pack_matrix(matrix, "int8")[None]
    assert relative_error(unpack(jnp.asarray(weights[0])).reshape(matrix.shape), matrix) < 0.008
    assert relative_error(native.linear(x, weights, 0, 40), x @ matrix.T) < 0.0125


@pytest.mark.parametrize("width", [1, 2, 3, 8, 32, 128])
def test_the_largest_int8_sums_neither_saturate_nor_wrap(native, width):
    """Once turned, weights and activations are parallel, and lie in so many neighbouring columns."""
    signs = np.float32([1, -1] * 8)[:, None]
    matrix = signs * (np.float32(np.arange(128) < width) @ int8_turn())
    found = native.linear(matrix, pack_matrix(matrix, "int8")[None], 0, 16)
    assert_allclose(found, matrix @ matrix.T, rtol=0.02)
