"""The attention kernel against float64, for every instruction set that this CPU has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemma_engine.kernels.layout import page_shape
from gemma_engine.kernels.pool import arrange_threads, take_profile
from gemma_engine.ops import AttentionWeights, Batch, Linear, PagedCache, Turning
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.ops.unfused import Unfused
from gemma_engine.types import LayerSpec, Rope, Seat
from tests.gemma_engine.ops.inputs import normal, stack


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


@pytest.mark.parametrize("threads", [1, 24])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 48), (2, 1, 256)])
def test_attention_between_its_products_gives_the_bits_of_its_steps(
    native, threads, heads, kv_heads, head_dim
):
    arrange_threads(native.name, [Seat(thread // 8) for thread in range(threads)])
    spec = LayerSpec(heads, kv_heads, head_dim, 0, 0.3, Rope(1), 0)
    outputs, found = (heads + 2 * kv_heads) * head_dim, heads * head_dim
    qkv, output = Linear(stack(2, outputs, 64, "q8")), Linear(stack(2, 64, found, "int8"))
    weights = AttentionWeights(qkv, output, jnp.asarray(normal(2, outputs)), normal(300, found))
    turning = Turning(normal(300, 32), tuple(jnp.asarray(normal(2, 2, head_dim))), True, 1e-6)
    positions = np.roll(np.arange(300, dtype=np.int32), 3)  # the last three come first, and only they attend

    def run(self_attention):
        pages = native.new_pages((1, 19, *page_shape(kv_heads, head_dim)))
        cache = PagedCache(pages, jnp.arange(19)[None])
        batch = Batch(positions, positions, 0 * positions, 300, 3)
        out, pages = self_attention(
            native, normal(300, 64), weights, turning, cache, batch, (1, 0), 3, spec=spec
        )
        return np.asarray(out)[:3], np.asarray(pages)

    np.testing.assert_equal(run(type(native).self_attention), run(Unfused.self_attention))


def attend_at_depth(ops, spec, rows, depth):
    """Every page of the context is one and the same, which has real keys and values."""
    cache = PagedCache(ops.new_pages((1, 2, *page_shape(spec.kv_heads, spec.head_dim))), None)
    qkv = normal(max(rows, 16), (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    table = jnp.zeros((1, depth // 16), jnp.int32)
    for first, count, wanted in [(0, 16, 0), (depth - rows, rows, rows)]:
        positions = np.arange(first, first + len(qkv), dtype=np.int32)
        batch = Batch(positions, positions, 0 * positions, count, wanted)
        out, pages = ops.attend(qkv, cache._replace(page_tables=table), batch, 0, wanted, spec=spec)
        cache = cache._replace(pages=pages)
    return np.asarray(out)[:rows]


def test_a_context_that_is_merged_in_waves_gives_the_bits_of_one_thread(native):
    arguments = native, LayerSpec(32, 1, 256, 0, 0.05, Rope(1), 0), 1, 65_536
    shared = attend_at_depth(*arguments)
    profile = take_profile(native.name, 2, lambda: attend_at_depth(*arguments))
    assert len(profile.jobs) == 1 + 5  # the first call only stores; a second wave is two jobs more
    arrange_threads(native.name, [Seat()])
    assert_array_equal(attend_at_depth(*arguments), shared)


@pytest.mark.parametrize("threads", [16, 64, 128])
def test_a_prompt_is_shared_by_its_queries_on_any_number_of_threads(native, threads):
    spec = LayerSpec(32, 4, 16, 0, 0.3, Rope(1), 0)  # 31B's global heads, but narrow
    *_, attending, _ = take_profile(
        native.name, threads, lambda: attend_at_depth(native, spec, 256, 2048)
    ).jobs
    assert attending.tasks == {16: 88, 64: 128, 128: 256}[threads]  # 4 KV heads, in tiles of 12, 8 and 4 rows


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
