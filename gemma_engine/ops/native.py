"""`Ops` as calls to the C++ kernels."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gemma_engine import kernels
from gemma_engine.checkpoints.packing import BLOCK_COLUMNS, PANEL_ROWS
from gemma_engine.ops import Batch, Cells, Edits, Pools, Site

RESCORED_PANELS = 256  # docs/performance.md gives what this loses


@functools.cache
def _target(variant: str, kernel: str) -> str:
    target = f"gemma_{variant}_{kernel}"
    handler = getattr(kernels.load_library(variant), f"gemma_{kernel}")
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _or_empty(gains: Array | None) -> Array:
    return jnp.zeros((0, 0), jnp.float32) if gains is None else gains


class NativeOps:
    def __init__(self, variant: str) -> None:
        self.name = variant

    def set_threads(self, threads: int) -> None:
        """For the whole process: all engines share one pool. Results do not depend on it."""
        kernels.load_library(self.name).gemma_set_threads(threads)

    def progress(self) -> int:
        return kernels.load_library(self.name).gemma_progress()

    def _kernel(self, kernel: str, results: Any, in_place: dict[int, int] | None = None) -> Any:
        return jax.ffi.ffi_call(_target(self.name, kernel), results, input_output_aliases=in_place)

    def embed(self, table: Array, tokens: Array, rows: Array | int, *, scale: float) -> Array:
        kernel = self._kernel("embed", _floats(len(tokens), table.shape[2] * BLOCK_COLUMNS))
        return kernel(table, tokens, rows, scale=np.float32(scale))

    def linear(self, x: Array, weights: Array, at: Site) -> Array:
        return self._kernel("linear", _floats(len(x), weights.shape[1] * PANEL_ROWS))(x, weights, *at)

    def gated_linear(
        self, x: Array, weights: Array, at: Site, *, activation: Literal["silu", "gelu"]
    ) -> Array:
        kernel = self._kernel("gated_linear", _floats(len(x), weights.shape[1] * PANEL_ROWS // 2))
        return kernel(x, weights, *at, gelu=activation == "gelu")

    def rms_norm(self, x: Array, gains: Array, at: Site, *, eps: float) -> Array:
        return self._kernel("rms_norm", _floats(*x.shape))(x, gains, *at, eps=np.float32(eps))

    def add_residual(self, x: Array, update: Array, gains: Array | None, at: Site, *, eps: float) -> Array:
        kernel = self._kernel("add_residual", _floats(*x.shape), in_place={0: 0})
        return kernel(x, update, _or_empty(gains), *at, eps=np.float32(eps))

    def rotations(self, positions: Array, frequencies: Array, rows: Array | int) -> Array:
        kinds, pairs = frequencies.shape
        return self._kernel("rotations", _floats(kinds, len(positions), 2 * pairs))(
            positions, frequencies, rows
        )

    def rotate(
        self,
        qkv: Array,
        rotations: Array,
        query_gains: Array | None,
        key_gains: Array | None,
        is_local: Array,
        at: Site,
        *,
        kv_heads: int,
        eps: float,
    ) -> Array:
        kernel = self._kernel("rotate", _floats(*qkv.shape), in_place={0: 0})
        gains = _or_empty(query_gains), _or_empty(key_gains)
        return kernel(qkv, rotations, *gains, is_local, *at, kv_heads=np.int32(kv_heads), eps=np.float32(eps))

    def attend(
        self, qkv: Array, pools: Pools, batch: Batch, is_local: Array, at: Site, *, window: int, scale: float
    ) -> tuple[Array, Pools]:
        # The kernel takes both pools and picks one: choosing with `lax.cond` would copy a whole pool.
        _, _, kv_heads, _, _, head_dim = pools.local.shape
        out = _floats(len(qkv), qkv.shape[1] - 2 * kv_heads * head_dim)
        same_pools = (ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools)
        kernel = self._kernel("attend", (out, *same_pools), in_place={1: 1, 2: 2})
        places = batch.page_tables, batch.sequences, batch.positions, batch.rows
        attended, *written = kernel(
            qkv, *pools, *places, is_local, *at, window=np.int32(window), scale=np.float32(scale)
        )
        return attended, Pools(*written)

    def edit(self, x: Array, batch: Batch, edits: Edits, at: Site) -> Array:
        kernel = self._kernel("edit", _floats(*x.shape), in_place={0: 0})
        return kernel(x, batch.sequences, batch.positions, *edits, *at)

    def record(self, states: Array, x: Array, cells: Cells, at: Site) -> Array:
        return self._kernel("record", _floats(*states.shape), in_place={0: 0})(states, x, *cells, *at)

    def best_tokens(
        self, x: Array, head: Array, screen: Array | None, allowed: Array, rows: Array | int, *, count: int
    ) -> tuple[Array, Array]:
        screen, rescored = (head, count) if screen is None else (screen, RESCORED_PANELS)
        kernel = self._kernel(
            "best_tokens", (ShapeDtypeStruct((len(x), count), jnp.int32), _floats(len(x), count))
        )
        return kernel(x, head, screen, allowed, rows, rescored=np.int32(rescored))
