"""Each kernel against its reference op, for every instruction set that this CPU has."""

import math
from concurrent.futures import ThreadPoolExecutor

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemma_engine.kernels.layout import PackedLoras
from gemma_engine.kernels.pool import arrange_threads
from gemma_engine.loading.packing.gguf_blocks import pack_blocks
from gemma_engine.loading.packing.panels import pack_matrix, packed_shape
from gemma_engine.ops import Batch, Captures, Edits, Linear, Routes, RowLoras, Turning
from gemma_engine.ops.call import ACTIVATIONS
from gemma_engine.ops.native import NativeOps
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.types import Seat
from tests.gemma_engine.ops.inputs import normal, stack
from tests.k_quants import KINDS, random_blocks, unit_scales

reference = ReferenceOps()
precisions = pytest.mark.parametrize("precision", ["bf16", "q8", "q4"])


def on_the_int8_grid(x):
    """Activations that the kernels' rounding leaves alone, so that they can be compared tightly."""
    blocks = x.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.round(blocks / scales) * scales).reshape(x.shape)


@precisions
def test_linear_gives_the_same_bits_for_any_number_of_rows(native, precision):
    x, weights = on_the_int8_grid(normal(260, 96)), stack(3, 80, 96, precision)
    whole = native.linear(x, weights, 1, 260)
    assert_allclose(whole, reference.linear(x, weights, 1, 260), atol=1e-5)
    for rows in (*range(14), 129):
        assert_array_equal(np.asarray(native.linear(x, weights, 1, rows))[:rows], np.asarray(whole)[:rows])


def packed(kind, blocks, columns):
    panels = np.empty(packed_shape(len(blocks), columns, kind.name.lower()), np.uint8)
    pack_blocks(blocks, panels)
    return panels[None]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_k_quants_are_the_weights_that_gguf_reads(native, kind):
    blocks, x = random_blocks(kind, 80, 768), on_the_int8_grid(normal(70, 768))
    weights, matrix = packed(kind, blocks, 768), gguf.dequantize(blocks, kind)
    tokens = np.arange(80, dtype=np.int32)
    for ops in (native, reference):
        assert_allclose(ops.embed(weights, tokens, 80, scale=1.0), matrix, rtol=1e-6, atol=1e-8)
        assert_allclose(ops.linear(x, weights, 0, 70), x @ matrix.T, atol=2e-5)
    whole = np.asarray(native.linear(x, weights, 0, 70))
    for rows in (1, 2, 5, 17):
        assert_array_equal(np.asarray(native.linear(x, weights, 0, rows))[:rows], whole[:rows])


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("byte", [0xFF, 0x77, 0])
def test_the_largest_k_quant_values_do_not_saturate(native, kind, byte):
    blocks = np.full_like(random_blocks(kind, 16, 256), byte)
    by_block = blocks.reshape(16, -1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind.name == "MXFP4":
        by_block[..., 0] = 128
    else:
        unit_scales(kind, by_block)
    x = np.repeat(np.array([[127], [-127], [127], [-127], [127]], np.float32), 256, axis=1)
    expected = x.astype(float) @ gguf.dequantize(blocks, kind).T  # which float32 cannot hold
    assert_allclose(native.linear(x, packed(kind, blocks, 256), 0, 5), expected, rtol=5e-7)


@pytest.mark.parametrize(
    ("size", "byte", "weight"), [(544, 0x80, -128), (544, 0x7F, 127), (288, 0xFF, 7), (288, 0, -8)]
)
def test_extreme_values_do_not_saturate(native, size, byte, weight):
    weights = np.full((1, 1, 2, size), byte, np.uint8)
    weights[..., -32:] = np.ones(16, np.float16).view(np.uint8)
    x = np.repeat(np.array([[127], [-127], [127], [-127], [127]], np.float32), 64, axis=1)
    for rows in (1, 5):
        assert_array_equal(native.linear(x, weights, 0, rows)[:rows], (64 * weight * x[:rows, :16]))


def gated_in_steps(ops, x, weights, activation):
    rows = len(x)
    both = (
        np.asarray(ops.linear(x, weights, 1, rows)).reshape(rows, -1, 2, 16).swapaxes(1, 2).reshape(rows, -1)
    )
    return ops.gate(*np.split(both, 2, axis=1), activation=activation)


@pytest.mark.parametrize("precision", ["bf16", "q8", "int8", "q4"])
@pytest.mark.parametrize("activation", ["gelu", "silu"])
@pytest.mark.parametrize("rows", [1, 150])
def test_an_mlp_gives_the_bits_of_its_steps(native, precision, activation, rows):
    x, gate_up, down = normal(rows, 128), stack(2, 768, 128, precision), stack(2, 128, 384, precision)
    expected = native.linear(gated_in_steps(native, x, gate_up, activation), down, 1, rows)
    arguments = x, Linear(gate_up), Linear(down), 1, rows
    assert_array_equal(native.gated_mlp(*arguments, activation=activation), expected)
    exact = reference.gated_mlp(*arguments, activation=activation)
    assert np.linalg.norm(expected - exact) / np.linalg.norm(exact) < (1e-5 if precision == "bf16" else 0.025)


def two_adapters(inputs):
    """For layer 1 of six panels. Adapter 1 has two terms on panels 1 to 4, and adapter 3 one on them all."""
    terms = np.int32([[1, 0, 6, 0], [1, 1, 4, 6], [1, 1, 4, 10], [3, 0, 6, 14]])
    down, up = np.float16(normal(4, inputs, 16)), np.float16(normal(20, 16, 16))
    return PackedLoras(down, up, terms, np.float32([9, 0.01, 0.02, 0.03]), np.int32([0, 1, 4]))


def test_each_row_gets_its_own_adapter_and_the_bits_that_it_gets_alone(native):
    x, weights, packed = on_the_int8_grid(normal(150, 64)), stack(2, 96, 64, "q8"), two_adapters(64)
    adapters = np.random.default_rng(0).integers(4, size=150, dtype=np.int32)
    plain = np.asarray(native.linear(x, weights, 1, 150))
    expected = plain.astype(float)
    for term, (adapter, first, count, first_up) in list(enumerate(packed.terms))[1:]:
        up = np.hstack(packed.up[first_up : first_up + count], dtype=float)
        update = x[adapters == adapter] @ packed.down[term].astype(float) @ up * packed.scales[term]
        expected[adapters == adapter, 16 * first : 16 * (first + count)] += update

    loras = RowLoras(jax.device_put(packed), adapters)
    whole = np.asarray(native.linear(x, weights, 1, 150, loras))
    for got in (whole, reference.linear(x, weights, 1, 150, loras)):
        assert_allclose(got, expected, atol=2e-5)
    assert_array_equal(whole[adapters % 2 == 0], plain[adapters % 2 == 0])
    for row in range(0, 150, 7):
        own = loras._replace(adapters=adapters[row : row + 1])
        assert_array_equal(native.linear(x[row : row + 1], weights, 1, 1, own)[0], whole[row])


def test_adapters_on_both_matrices_of_an_mlp(native):
    adapters = np.random.default_rng(0).integers(4, size=150, dtype=np.int32)
    loras = RowLoras(jax.device_put(two_adapters(96)), adapters)
    arguments = Linear(stack(2, 192, 96, "bf16"), loras), Linear(stack(2, 96, 96, "bf16"), loras), 1, 150
    got, expected = (
        ops.gated_mlp(normal(150, 96), *arguments, activation="silu") for ops in (native, reference)
    )
    assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


def test_gate_and_soft_cap(native):
    x = normal(3, 48) * np.float32([[0.1], [10], [1000]])
    got, expected = (
        ops.evaluate(ops.gate(x, x[::-1].copy(), activation="gelu"), 3) for ops in (native, reference)
    )
    assert_allclose(got, expected, rtol=1e-3, atol=1e-4)
    x[0, :3] = -np.inf, np.inf, np.nan
    for ops in (native, reference):
        expected = np.where(x == -np.inf, x, 30 * np.tanh(x / 30))
        assert_allclose(ops.soft_cap(jnp.asarray(x), 3, cap=30.0), expected, atol=1e-5)


def test_routes_by_hand(native):
    scores = np.log(np.float32([[1, 9, 4, 1, *[99] * 12], [4, 4, 4, 1, *[99] * 12]]))  # and a panel's padding
    scales = jnp.asarray([[0.0] * 4, [1, 2, 3, 4]])
    for ops in (native, reference):
        chosen, shares = ops.route(scores, scales, 1, 2, chosen=2, scale=0.5)
        assert chosen.tolist() == [[1, 2], [0, 1]]
        assert_allclose(shares, [[0.6 * 2, 0.4 * 3], [0.5, 0.5 * 2]], rtol=1e-6)


@precisions
def test_a_row_gets_the_same_bits_of_its_experts_whoever_shares_them(native, precision):
    x, experts = on_the_int8_grid(normal(150, 64)), 5
    chosen = np.argsort(normal(150, experts - 1), axis=1)[:, :3].astype(np.int32)
    gate_up, down = (np.array(stack(2, experts * 64, inputs, precision)) for inputs in (64, 32))

    def mixed(ops, rows):
        routes = Routes(chosen[rows], normal(150, 3)[rows])
        return np.asarray(
            ops.mix_experts(
                x[rows],
                routes,
                jnp.array(gate_up),
                jnp.array(down),
                1,
                len(x[rows]),
                experts=experts,
                activation="gelu",
            )
        )

    expected = mixed(reference, slice(None))
    gate_up[1, -4:] = down[1, -4:] = 0xFF  # NaN, in an expert that nobody chose
    whole = mixed(native, slice(None))
    misses = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert misses.max() < (1e-4 if precision == "bf16" else 0.02)  # what goes down is rounded again
    for rows in (slice(1), slice(7, 12), slice(None, None, -1)):
        assert_array_equal(mixed(native, rows), whole[rows])


@precisions
def test_embed(native, precision):
    arguments = stack(1, 48, 64, precision), np.array([0, 47, 17, 16], np.int32), 4
    assert_allclose(native.embed(*arguments, scale=3.0), reference.embed(*arguments, scale=3.0), rtol=1e-6)


@pytest.mark.parametrize("gains", [None, jnp.asarray(normal(2, 64))], ids=["plain", "normed"])
def test_norms_residuals_and_rope(native, gains):
    positions, frequencies = np.array([0, 5, 70000], np.int32), np.abs(normal(32))

    def run(ops):
        x = ops.add(normal(3, 64), ops.rms_norm(1e5 * normal(4, 64)[1:], gains, 1, eps=1e-6))
        both = None if gains is None else (gains, 2 * gains)
        turning = Turning(ops.rotations(positions, frequencies, 3), both, gains is not None, 1e-6)
        rotated = ops.rotate(normal(3, 7 * 64), turning, 1, 3, kv_heads=1, head_dim=64)
        return ops.evaluate(ops.rms_norm(x, jnp.asarray(normal(2, 64)), 1, eps=1e-6), 3), rotated

    for got, expected in zip(run(native), run(reference), strict=True):
        assert_allclose(got, expected, atol=2e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layer_norm_bias_and_activation(native, activation):
    x, (gains, biases) = 3 * normal(4, 96) + 50, jnp.asarray(normal(2, 2, 96))

    def run(ops):
        biased = ops.add_bias(ops.layer_norm(x, gains, biases, 1, eps=0.1), biases, 0)
        return ops.evaluate(ops.activate(biased, activation), 4)

    assert_allclose(run(native), run(reference), atol=2e-5)


def test_exact_gelu_is_within_4e_6_everywhere(native):
    x = np.float32([*np.linspace(-12, 12, 4092), -1e30, -100, 100, 1e4])
    expected = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()]
    assert_allclose(
        native.evaluate(native.activate(x[None], "exact_gelu"), 1)[0], expected, rtol=0, atol=4e-6
    )


def test_a_formula_by_hand_and_as_the_input_of_a_product(native):
    x, other = np.tile(np.float32([[-3, 1], [2, np.nan]]), 8), np.full((2, 16), 4, np.float32)
    bounds = jnp.float32([[[9], [-1]], [[9], [1.5]]])
    factors = jnp.float32([[0] * 16, [1, 10] * 8])
    expected = np.hstack([np.tile([[-2, 20], [3, np.nan]], 8), np.tile([[-2, -4], [-4.5, np.nan]], 8)])
    for ops in (native, reference):
        left = ops.scale(ops.multiply(ops.clip(x, *bounds, 1), factors, 1), 2)
        right = ops.multiply(
            ops.add(other, ops.scale(ops.add(x, ops.scale(other, -0.25)), 0.5)), bounds[0], 1
        )
        assert_array_equal(ops.evaluate(ops.join(left, right), 2), expected)
    formula, weights = native.join(other, native.scale(x, 2)), stack(1, 16, 32, "q8")
    assert_array_equal(
        native.linear(formula, weights, 0, 2), native.linear(np.hstack([other, 2 * x]), weights, 0, 2)
    )


@precisions
def test_best_tokens(native, precision):
    x, head = -np.abs(on_the_int8_grid(normal(3, 32))), np.abs(normal(16000, 32))
    head[15990:] = 0  # padding, whose logit of 0 would beat every real one
    head[9000] = head[123] = head[5] / 100
    packed = jnp.asarray(pack_matrix(head, precision)[None])
    bits = np.arange(16000)[None].repeat(3, axis=0) < 15990
    bits[1, 1000:8000] = bits[2, 200:8990] = bits[2, 9001::2] = False
    allowed = np.packbits(bits, axis=1, bitorder="little").view(np.uint16)
    expected_tokens, expected_logits = reference.best_tokens(x, packed, None, allowed, 3, count=20)
    for screen in (None, pack_matrix(head, "q4")[None]):
        tokens, logits = native.best_tokens(x, packed, screen, allowed, 3, count=20)
        assert np.take_along_axis(bits, np.asarray(tokens), axis=1).all()
        assert_array_equal(tokens, expected_tokens)
        assert_array_equal(tokens[:, :2], [[123, 9000]] * 3)
        assert_allclose(logits, expected_logits, atol=1e-4)


def test_edits_touch_only_their_own_layer_and_sequence(native):
    x, vectors = normal(6, 64), normal(5, 2, 64) / 8
    sequences, positions = np.array([[0, 0, 1, 1, 2, 0], [0, 1, 0, 1, 7, 2]], np.int32)
    batch = Batch(positions, positions, sequences, 6, 6)
    places = np.array([[3, 0, 1, 1], [3, 1, 0, -1], [2, 2, 0, -1], [3, 1, 1, -1], [3, 2, 1, -1]], np.int32)
    arguments = batch, Edits(jnp.asarray(places), jnp.asarray(vectors), 4), 3, 6
    got, expected = (np.asarray(ops.edit(jnp.array(x), *arguments)) for ops in (native, reference))
    assert_allclose(got, expected, atol=1e-5)
    assert (got != x).any(axis=1).tolist() == [False, True, True, True, False, False]


def capture(ops, *places):
    captures = Captures(np.array(places, np.int32), len(places))
    return ops.capture(jnp.zeros((len(places), 32)), jnp.asarray(normal(3, 32)), captures, 1, 3)


def test_capture(native):
    for ops in (native, reference):
        assert_array_equal(capture(ops, (1, 2), (0, 1), (1, 0)), normal(3, 32)[[2, 1, 0]] * [[1], [0], [1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.linear(normal(2, 32), stack(2, 16, 32, "q8"), 2, 2), "layer 2"),
        (lambda ops: ops.linear(normal(2, 32), stack(2, 16, 32, "q8"), 0, 3), "row count 3"),
        (lambda ops: ops.linear(normal(2, 64), stack(2, 16, 32, "q8"), 0, 2), "wrong width"),
        (lambda ops: ops.linear(normal(2, 32), np.zeros((1, 1, 1, 99), np.uint8), 0, 2), "not packed"),
        (lambda ops: ops.embed(stack(1, 16, 32, "q4"), np.array([16], np.int32), 1, scale=1), "token 16"),
        (lambda ops: ops.evaluate(ops.rms_norm(normal(2, 32), normal(1, 64), 0, eps=0), 2), "wrong width"),
        (lambda ops: ops.evaluate(ops.add(normal(2, 32), normal(2, 64)), 2), "wrong width"),
        (lambda ops: ops.evaluate(ops.add(normal(2, 32), normal(1, 32)), 2), "row count 2"),
        (
            lambda ops: ops.best_tokens(
                normal(1, 32), stack(1, 16, 32, "q8"), None, np.ones((1, 2), np.uint16), 1, count=4
            ),
            "mask",
        ),
        (lambda ops: capture(ops, (1, 3)), "row 3"),
        (lambda ops: ops.embed(stack(1, 16, 128, "int8"), np.array([0], np.int32), 1, scale=1), "never int8"),
    ],
)
def test_bad_shapes_and_indices_are_errors(native, call, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(native))


def test_progress_shows_inside_one_long_kernel():
    ops = NativeOps("portable")
    arrange_threads(ops.name, [Seat()])
    x, weights = normal(256, 2048), stack(1, 2048, 2048, "bf16")
    with ThreadPoolExecutor(1) as thread:
        product, seen = thread.submit(lambda: ops.linear(x, weights, 0, 256).block_until_ready()), set()
        while not product.done():
            seen.add(ops.progress())
    assert len(seen) > 6  # it is two or three jobs
    assert ops.progress() == ops.progress()
