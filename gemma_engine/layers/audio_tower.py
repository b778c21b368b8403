"""The Flax audio tower of every family.

A clip takes a second, so it is computed in slices, and a run may stop after any. The first slice makes the
stream, each layer is one more, and the last makes the soft tokens.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from gemma_engine.layers.context import AudioContext
from gemma_engine.layers.hearing import AudioLayers
from gemma_engine.layers.parameters import Storage, declare
from gemma_engine.ops import Input, Ops
from gemma_engine.types import AudioConfig
from gemma_engine.types.audio import CLIP_TOKENS

ENTERING_TOKENS = 50  # at a time, since each takes 200 kB on its way in. It divides `CLIP_TOKENS`


class Samples(NamedTuple):
    by_token: Input  # int16 [1 + CLIP_TOKENS, SAMPLES_PER_TOKEN], after a row of zeros
    num_samples: Input
    num_tokens: Input


class AudioState(NamedTuple):
    slice: Array  # the index of the next one
    soft_tokens: Array  # [CLIP_TOKENS, the decoder's width]
    x: Array  # [CLIP_TOKENS, the tower's]


def count_slices(config: AudioConfig) -> int:
    return config.num_layers + 2


def new_state(config: AudioConfig) -> AudioState:
    soft_tokens = jnp.zeros((CLIP_TOKENS, config.output_width))
    return AudioState(jnp.int32(0), soft_tokens, jnp.zeros((CLIP_TOKENS, config.width)))


class AudioTower(nn.Module):
    config: AudioConfig
    hearing: AudioLayers
    ops: Ops
    storage: Storage

    @nn.compact
    def __call__(self, samples: Samples, state: AudioState, until: Array) -> AudioState:
        """Computes the slices before `until`."""
        hearing = self.hearing
        rows = samples.num_tokens
        weights = declare(self, self.storage, hearing.stacks(self.config))
        # The outer weights are sensitive, and are filed under layer 0.
        outer = AudioContext(config=self.config, ops=self.ops.precise, weights=weights, layer=0, rows=rows)

        def enter_chunk(chunk: Array, x: Array) -> Array:
            first = chunk * ENTERING_TOKENS
            own = lax.dynamic_slice_in_dim(samples.by_token, first, 1 + ENTERING_TOKENS) / 32768
            stream = hearing.enter(replace(outer, rows=ENTERING_TOKENS), own, first, samples.num_samples)
            return lax.dynamic_update_slice_in_dim(x, self.ops.evaluate(stream, ENTERING_TOKENS), first, 0)

        def enter(state: AudioState) -> AudioState:
            return state._replace(x=lax.fori_loop(0, -(-rows // ENTERING_TOKENS), enter_chunk, state.x))

        def layer(state: AudioState) -> AudioState:
            stream = hearing.forward(replace(outer, ops=self.ops, layer=state.slice - 1), state.x)
            return state._replace(x=self.ops.evaluate(stream, rows))

        def project(state: AudioState) -> AudioState:
            return state._replace(soft_tokens=self.ops.evaluate(hearing.project(outer, state.x), rows))

        def run(state: AudioState, end: int, compute: Callable[[AudioState], AudioState]) -> AudioState:
            return lax.while_loop(
                lambda state: state.slice < jnp.minimum(until, end),
                lambda state: compute(state)._replace(slice=state.slice + 1),
                state,
            )

        state = run(state, 1, enter)
        if self.config.num_layers:
            state = run(state, 1 + self.config.num_layers, layer)
        return run(state, count_slices(self.config), project)
