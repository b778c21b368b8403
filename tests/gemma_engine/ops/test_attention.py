"""The attention kernel against float64, for every instruction set that this CPU has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemma_engine.kernels.layout import page_shape
from gemma_engine.ops import Batch, PagedCache
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.types import LayerSpec, Rope
from tests.gemma_engine.ops.inputs import normal


def attend(ops, qkv, kv_heads, window, steps, page_tables=None):
    """Two sequences of 300 tokens, interleaved, fed in steps that end at these rows."""
    rows = np.arange(600, dtype=np.int32)
    sequences, positions = rows // 20 % 2, rows // 40 * 20 + rows % 20
    if page_tables is None:
        page_tables = np.random.default_rng(0).permutation(38).astype(np.int32).reshape(2, 19)
    spec = LayerSpec(qkv.shape[1] // 32 - 2 * kv_heads, kv_heads, 32, 0, 0.3, Rope(1), window)
    pages, outputs = ops.new_pages((2, 38, *page_shape(kv_heads, 32))), []
    for start, end in zip([0, *steps], steps, strict=False):
        part, count = slice(start, end), end - start
        batch = Batch(rows[part], positions[part], sequences[part], count, count)
        out, pages = ops.attend(
            qkv[part], PagedCache(pages, jnp.asarray(page_tables)), batch, 1, count, spec=spec
        )
        outputs.append(out)
    return np.concatenate(outputs)


@pytest.mark.parametrize("column", [70, 100], ids=["key", "value"])
@pytest.mark.parametrize("size", [np.inf, -1e20, np.nan])
@pytest.mark.parametrize("steps", [[600], [131, 132, 599, 600]])
def test_a_key_or_value_out_of_range_spoils_just_the_rows_that_attend_to_it(native, column, size, steps):
    qkv, rows = normal(600, 4 * 32), np.arange(600)
    clean = attend(native, qkv, 1, 0, steps)
    qkv[130, column] = size
    found, attends = attend(native, qkv, 1, 0, steps), (rows >= 130) & (rows // 20 % 2 == 0)
    assert np.isnan(found[attends]).all()
    assert_array_equal(found[~attends], clean[~attends])


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2), (32, 1)])
@pytest.mark.parametrize("window", [0, 150])
def test_attention_gives_the_same_bits_in_any_steps(native, heads, kv_heads, window):
    arguments = normal(600, (heads + 2 * kv_heads) * 32), kv_heads, window
    whole = attend(native, *arguments, [600])
    assert_allclose(whole, attend(ReferenceOps(), *arguments, [600]), atol=1e-3)
    assert_array_equal(attend(native, *arguments, [1, 2, 299, 300, 597, 598, 599, 600]), whole)


@pytest.mark.parametrize(
    ("page", "width", "message"), [(38, 19, "page 38"), (-1, 19, "page -1"), (0, 3, "position 48")]
)
def test_pages_that_do_not_exist_are_errors(native, page, width, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        attend(native, normal(600, 96), 1, 0, [600], np.full((2, width), page, np.int32))


class Context:
    """One sequence, all of whose keys are cached. `outputs` are those of its last rows, together."""

    def __init__(self, ops, queries, keys, values, scale, window=0, rows=8):
        self._ops = ops
        self._parts = queries, keys, values
        length, kv_heads, head_dim = keys.shape
        self._spec = LayerSpec(queries.shape[1], kv_heads, head_dim, 0, scale, Rope(1), window)
        self._qkv = np.concatenate(self._parts, axis=1, dtype=np.float32).reshape(length, -1)
        self._table = np.random.default_rng(0).permutation(-(-length // 16)).astype(np.int32)[None]
        self._pages = ops.new_pages((1, self._table.size, *page_shape(kv_heads, head_dim)))
        self.positions = np.arange(length - rows, length, dtype=np.int32)
        self.outputs = self.attend(np.roll(np.arange(length, dtype=np.int32), rows), rows)

    def attend(self, positions, count):
        batch = Batch(positions, positions, 0 * positions, len(positions), count)
        cache = PagedCache(self._pages, self._table)
        out, self._pages = self._ops.attend(self._qkv[positions], cache, batch, 0, count, spec=self._spec)
        return np.asarray(out)[:count]

    def in_float64(self, cache_type=np.float64):
        queries, *cached = self._parts
        spec = self._spec
        keys, values = (each.astype(cache_type).astype(float).swapaxes(0, 1) for each in cached)
        outputs = []
        for position in self.positions:
            seen = slice(position + 1 - spec.window if spec.window else 0, position + 1)
            grouped = queries[position].reshape(spec.kv_heads, -1, spec.head_dim)
            scores = grouped @ keys[:, seen].swapaxes(1, 2) * spec.query_scale
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            outputs.append((weights / weights.sum(axis=2, keepdims=True) @ values[:, seen]).ravel())
        return np.array(outputs)

    def error_beside_float16s(self):
        exact = self.in_float64()
        return np.linalg.norm(self.outputs - exact) / np.linalg.norm(self.in_float64(np.float16) - exact)


def random_heads(length, heads, kv_heads, head_dim):
    return np.split(normal(length, heads + 2 * kv_heads, head_dim), [heads, heads + kv_heads], axis=1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(4, 1, 256, 512), (16, 2, 512, 0), (32, 16, 128, 1024), (9, 3, 64, 0), (16, 16, 80, 0)],
    ids=["gemma-270m", "gemma-4-26b", "gemma-27b", "smollm2-135m", "siglip"],
)
def test_real_shapes_give_the_same_bits_in_a_prompt_and_in_decoding(
    native, heads, kv_heads, head_dim, window
):
    parts = random_heads(2500, heads, kv_heads, head_dim)
    context = Context(native, *parts, 2 * head_dim**-0.5, window, rows=70)
    assert context.error_beside_float16s() < 0.6
    for row in (0, 33, 69):
        assert_array_equal(context.attend(context.positions[row : row + 1], 1)[0], context.outputs[row])


@pytest.mark.parametrize("spread", [0, 1, 20], ids=["even", "usual", "sharp"])
@pytest.mark.parametrize("head_dim", [64, 512])
@pytest.mark.parametrize("outliers", [1, 10])
def test_the_error_is_less_than_a_float16_caches(native, spread, head_dim, outliers):
    queries, keys, values = random_heads(600, 8, 1, head_dim)
    keys[..., 5::64] *= outliers
    context = Context(native, queries, keys, values, spread * head_dim**-0.5)
    assert context.error_beside_float16s() < 1


@pytest.mark.parametrize("size", [1, -1e6, 1e-6])
@pytest.mark.parametrize("width", [1, 2, 3, 128, 512])
def test_the_largest_sums_do_not_overflow(native, size, width):
    """Half of the keys are the query itself, and half its opposite. Every number of a value is its peak."""
    vector = np.float32(np.arange(512) < width) * np.float32(size)
    signs = np.where(np.arange(256) < 128, 1, -1)[:, None, None]
    queries = np.broadcast_to(vector, (256, 1, 512))
    context = Context(
        native, queries, signs * vector, signs * np.full(512, size), 1 / (width * size**2), rows=1
    )
    assert_allclose(context.outputs, size * np.tanh(1), rtol=5e-4)
