import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant
from gguf.quants import dequantize, quantize

from gemma_engine.loading.packing.panels import pack_matrix, pack_screen
from tests.gemma_engine.loading.unpacking import unpack

GGUF_TYPES = {"bf16": Quant.BF16, "q8": Quant.Q8_0, "q4": Quant.Q4_0}


def through_gguf(matrix, precision):
    return dequantize(quantize(matrix, GGUF_TYPES[precision]), GGUF_TYPES[precision])


@pytest.mark.parametrize("precision", GGUF_TYPES)
@pytest.mark.parametrize("shape", [(16, 32), (48, 96), (1040, 640), (32, 21504)])
def test_packed_values_are_those_of_gguf(precision, shape):
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.testing.assert_array_equal(unpack(pack_matrix(matrix, precision)), through_gguf(matrix, precision))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", GGUF_TYPES)
def test_ties_and_zeros_round_as_in_gguf(precision):
    matrix = np.zeros((16, 32), np.float32)
    matrix[0] = np.arange(32) - 15.5
    matrix[0, :3] = 127, 0.49999997, -0.49999997
    matrix[1] = np.arange(32) / 2 - 8
    matrix[2, :3] = 3, -3, 0.1  # the last keeps it off any grid
    matrix[3, :3] = -3, 3, 0.1
    matrix[4] = 1e-30
    np.testing.assert_array_equal(unpack(pack_matrix(matrix, precision)), through_gguf(matrix, precision))


@pytest.mark.parametrize("precision", GGUF_TYPES)
def test_memory_order_and_float_type_do_not_matter(precision):
    matrix = np.random.default_rng(0).standard_normal((64, 32), np.float32).T
    expected = pack_matrix(matrix.copy(), precision)
    np.testing.assert_array_equal(pack_matrix(matrix.astype(np.float64), precision), expected)


def test_partial_blocks_are_refused():
    with pytest.raises(ValueError, match="16 x 48"):
        pack_matrix(np.zeros((16, 48)), "q8")


@pytest.mark.filterwarnings("error")
def test_the_screen_is_closer_to_the_head_than_q4_0():
    matrix = np.random.default_rng(0).standard_normal((256, 640), np.float32)
    matrix[7] = 0
    head = pack_matrix(matrix, "q8")
    screen = np.empty((16, 20, 288), np.uint8)
    pack_screen(head, screen)
    exact = unpack(head)
    assert np.mean((unpack(screen) - exact) ** 2) < 0.92 * np.mean((through_gguf(exact, "q4") - exact) ** 2)
    assert not unpack(screen)[7].any()
