"""The Flax vision tower of every family. Shapes: C chunks of R patches, and D the tower's width.

A view takes seconds, so it is computed in slices, and a run may stop after any. The slices go through all
chunks once for each layer, and once more: a pass finishes one layer and computes the next one's keys. So one
loop over the stacked weights is compiled, however deep the tower, and only two layers' keys are ever kept.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from gemma_engine.kernels.layout import PAGE_TOKENS, page_shape
from gemma_engine.layers.context import TowerContext
from gemma_engine.layers.parameters import Storage, declare
from gemma_engine.layers.vision import TowerLayers, slice_rows
from gemma_engine.ops import Batch, Input, Int, Ops, PagedCache
from gemma_engine.types import TowerConfig


class Patches(NamedTuple):
    pixels: Input  # uint8 [C, R, values]
    positions: Input  # [C, 2, R]: x and y
    real: Input  # how many are not padding


class TowerState(NamedTuple):
    slice: Array  # the index of the next one
    soft_tokens: Array  # [C, R / cell ** 2, the decoder's width]
    x: Array  # [C, R, D]
    queries: Array | None = None  # these two where there are layers
    pages: Array | None = None  # of the odd and the even layers


def most_chunks(config: TowerConfig) -> int:
    return -(-config.most_tokens * config.cell**2 // slice_rows(config))


def new_state(config: TowerConfig, vision: TowerLayers, ops: Ops) -> TowerState:
    chunks = most_chunks(config)
    rows = slice_rows(config)
    soft_tokens = jnp.zeros((chunks, rows // config.cell**2, config.output_width))
    state = TowerState(jnp.int32(0), soft_tokens, jnp.zeros((chunks, rows, config.width)))
    if not config.num_layers:
        return state
    spec = vision.layer_spec(config)
    pages = ops.new_pages((2, -(-chunks * rows // PAGE_TOKENS), *page_shape(spec.heads, spec.head_dim)))
    return state._replace(queries=jnp.zeros((chunks, rows, spec.heads * spec.head_dim)), pages=pages)


class VisionTower(nn.Module):
    config: TowerConfig
    vision: TowerLayers
    ops: Ops
    storage: Storage

    @nn.compact
    def __call__(self, patches: Patches, state: TowerState, until: Array) -> TowerState:
        """Computes the slices before `until`."""
        weights = declare(self, self.storage, self.vision.stacks(self.config))
        num_chunks = -(-patches.real // slice_rows(self.config))
        num_layers = self.config.num_layers

        def run(
            state: TowerState, last_pass: int, is_first: bool = False, is_last: bool = False
        ) -> TowerState:
            end = jnp.minimum(until, (last_pass + 1) * num_chunks)

            def advance(state: TowerState) -> TowerState:
                layer, chunk = divmod(state.slice, num_chunks)
                return self._slice(weights, patches, state, layer, chunk, is_first, is_last)

            return lax.while_loop(lambda state: state.slice < end, advance, state)

        if not num_layers:
            return run(state, 0, is_first=True, is_last=True)
        state = run(state, 0, is_first=True)
        state = run(state, num_layers - 1)
        return run(state, num_layers, is_last=True)

    @nn.nowrap
    def _slice(
        self,
        weights: Mapping[str, Array],
        patches: Patches,
        state: TowerState,
        layer: Array,
        chunk: Array,
        is_first: bool,
        is_last: bool,
    ) -> TowerState:
        """Takes a chunk from the attention of the layer before to that of this one."""
        vision = self.vision
        size = slice_rows(self.config)
        rows = jnp.minimum(size, patches.real - chunk * size)
        x_positions, y_positions = patches.positions[chunk]
        ctx = TowerContext(
            config=self.config,
            ops=self.ops.precise,  # the outer weights are sensitive
            weights=weights,
            layer=0,  # where the outer weights are filed
            rows=rows,
            x_positions=x_positions,
            y_positions=y_positions,
        )
        attend = self._attention(chunk * size + jnp.arange(size), rows, patches.real)
        state = state._replace(slice=state.slice + 1)
        if is_first:
            stream = vision.enter(ctx, patches.pixels[chunk].astype(jnp.float32))
        else:
            assert state.queries is not None
            attended, state = attend(state.queries[chunk], state, layer - 1, rows)
            stream = vision.after_attention(
                replace(ctx, ops=self.ops, layer=layer - 1), state.x[chunk], attended
            )
        x = self.ops.evaluate(stream, rows)
        if is_last:
            cells = rows // self.config.cell**2
            soft_tokens = self.ops.evaluate(
                vision.project(replace(ctx, rows=cells), vision.pool(ctx, x)), cells
            )
            return state._replace(soft_tokens=state.soft_tokens.at[chunk].set(soft_tokens))
        qkv = self.ops.evaluate(vision.before_attention(replace(ctx, ops=self.ops, layer=layer), x), rows)
        _, state = attend(qkv, state, layer, 0)  # which only stores
        assert state.queries is not None
        queries = state.queries.at[chunk].set(qkv[:, : qkv.shape[1] // 3])
        return state._replace(x=state.x.at[chunk].set(x), queries=queries)

    @nn.nowrap
    def _attention(
        self, indices: Array, rows: Array, count: Array
    ) -> Callable[..., tuple[Array, TowerState]]:
        """The decoder's own, with a view as one sequence that is one block."""
        zeros = jnp.zeros_like(indices)
        batch = Batch(zeros, indices, zeros, rows, rows, block_ends=zeros + count - 1)

        def attend(given: Array, state: TowerState, layer: Array, wanted: Int) -> tuple[Array, TowerState]:
            assert state.pages is not None
            spec = self.vision.layer_spec(self.config)
            spec = replace(spec, kv="shared") if given.shape[1] == spec.heads * spec.head_dim else spec
            cache = PagedCache(state.pages, jnp.arange(state.pages.shape[1])[None])
            attended, pages = self.ops.attend(given, cache, batch, layer % 2, wanted, spec=spec)
            return attended, state._replace(pages=pages)

        return attend
