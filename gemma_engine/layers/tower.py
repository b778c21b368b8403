"""The Flax vision tower of every family. Shapes: C chunks of R patches, and D the tower's width.

A view takes seconds, so it is computed in slices, and a run may stop after any. The slices go through all
chunks once for each layer, and once more: a pass finishes one layer and computes the next one's keys. So one
loop over the stacked weights is compiled, however deep the tower, and only two layers' keys are ever kept.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.layers.vision import TowerContext, TowerLayers, slice_rows
from gemma_engine.ops import Batch, Int, Ops, PagedCache
from gemma_engine.types import TowerConfig


class Patches(NamedTuple):
    pixels: Array  # uint8 [C, R, values]
    positions: Array  # [C, 2, R]: x and y
    real: Array  # how many are not padding


class TowerState(NamedTuple):
    slice: Array  # the index of the next one
    soft_tokens: Array  # [C, R / cell ** 2, the decoder's width]
    x: Array  # [C, R, D]
    queries: Array | None = None  # these two where there are layers
    pages: Array | None = None  # of the odd and the even layers


def most_chunks(config: TowerConfig) -> int:
    return -(-config.most_tokens * config.cell**2 // slice_rows(config))


def new_state(config: TowerConfig, layers: TowerLayers, ops: Ops) -> TowerState:
    chunks, rows = most_chunks(config), slice_rows(config)
    soft_tokens = jnp.zeros((chunks, rows // config.cell**2, config.output_width))
    state = TowerState(jnp.int32(0), soft_tokens, jnp.zeros((chunks, rows, config.width)))
    if not config.layers:
        return state
    spec = layers.attention(config)
    pages = ops.new_pages((2, -(-chunks * rows // PAGE_TOKENS), spec.heads, 2, PAGE_TOKENS, spec.head_dim))
    return state._replace(queries=jnp.zeros((chunks, rows, spec.heads * spec.head_dim)), pages=pages)


class Tower(nn.Module):
    config: TowerConfig
    layers: TowerLayers
    ops: Ops

    def __call__(self, patches: Patches, state: TowerState, until: Array) -> TowerState:
        """Computes the slices before `until`."""
        chunks, depth = -(-patches.real // slice_rows(self.config)), self.config.layers

        def run(passes: int, is_first: bool, is_last: bool, state: TowerState) -> TowerState:
            def is_within(_: Tower, state: TowerState) -> Any:
                return state.slice < jnp.minimum(until, passes * chunks)

            def advance(tower: Tower, state: TowerState) -> TowerState:
                return tower.slice(patches, state, *divmod(state.slice, chunks), is_first, is_last)

            return nn.while_loop(is_within, advance, self, state)

        state = run(1, True, not depth, state)
        return run(depth + 1, False, True, run(depth, False, False, state)) if depth else state

    def slice(
        self, patches: Patches, state: TowerState, layer: Array, chunk: Array, is_first: bool, is_last: bool
    ) -> TowerState:
        """Takes a chunk from the attention of the layer before to that of this one."""
        config, layers, size = self.config, self.layers, slice_rows(self.config)
        rows = jnp.minimum(size, patches.real - chunk * size)
        tower = TowerContext(config, self.ops, self.variables["params"], 0, rows, *patches.positions[chunk])
        attend = self._attention(chunk * size + jnp.arange(size), rows, patches.real)
        state = state._replace(slice=state.slice + 1)
        if is_first:
            x = layers.enter(tower, patches.pixels[chunk].astype(jnp.float32))
        else:
            assert state.queries is not None
            attended, state = attend(state.queries[chunk], state, layer - 1, rows)
            x = layers.after_attention(replace(tower, layer=layer - 1), state.x[chunk], attended)
        if is_last:
            soft_tokens = layers.project(replace(tower, rows=rows // config.cell**2), layers.pool(tower, x))
            return state._replace(soft_tokens=state.soft_tokens.at[chunk].set(soft_tokens))
        qkv = layers.before_attention(replace(tower, layer=layer), x)
        _, state = attend(qkv, state, layer, 0)  # which only stores
        assert state.queries is not None
        queries = state.queries.at[chunk].set(qkv[:, : qkv.shape[1] // 3])
        return state._replace(x=state.x.at[chunk].set(x), queries=queries)

    def _attention(
        self, indices: Array, rows: Array, count: Array
    ) -> Callable[..., tuple[Array, TowerState]]:
        """The decoder's own, with a view as one sequence that is one block."""
        zeros = jnp.zeros_like(indices)
        batch = Batch(zeros, indices, zeros, rows, rows, block_ends=zeros + count - 1)

        def attend(given: Array, state: TowerState, layer: Array, wanted: Int) -> tuple[Array, TowerState]:
            assert state.pages is not None
            spec = self.layers.attention(self.config)
            spec = replace(spec, kv="shared") if given.shape[1] == spec.heads * spec.head_dim else spec
            cache = PagedCache(state.pages, jnp.arange(state.pages.shape[1])[None])
            attended, pages = self.ops.attend(given, cache, batch, layer % 2, wanted, spec=spec)
            return attended, state._replace(pages=pages)

        return attend
