"""The derivatives of the last layer's output by the earlier ones', on one text, with the reference ops."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.execution.programs import XLA_OPTIONS
from gemma_engine.layers import Architecture
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.layers.decoder import (
    Carry,
    DecoderLayer,
    Inputs,
    layer_parameters,
    rotations,
)
from gemma_engine.layers.parameters import storage_of
from gemma_engine.ops import Batch, DeltaWeights, Int, PagedCache
from gemma_engine.ops.reference import ReferenceOps, is_visible, split_heads
from gemma_engine.types import CacheSpec, KeyValueSpec, LayerSpec, Recurrence

FIRST_POSITION = 16  # the earlier ones act as attention sinks, and are unlike the rest


class _UncachedOps(ReferenceOps):
    """All rows are one text. Differentiating through pages would cost more than all the products."""

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        visible = is_visible(batch.positions[:, None] - batch.positions, spec.window)
        queries, *own = split_heads(qkv, 0 if spec.kv == "shared" else spec.kv_heads, spec.head_dim)
        keys, values = cache.pages if spec.kv == "shared" else own
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible, scale=spec.query_scale)
        return attended.reshape(len(qkv), -1), jnp.stack([keys, values]) if len(cache.pages) else cache.pages

    def recur(
        self,
        projected: tuple[Array, Array, Array],
        weights: DeltaWeights,
        cache: PagedCache,
        batch: Batch,
        layer: Int,
        layer_in_cache: Int,
        *,
        spec: Recurrence,
        eps: float,
    ) -> tuple[Array, Array]:
        table = jnp.array([[-1, 0, 0, 0, -1, 0, -1]])  # from zeros, in the one slot, with no snapshots
        fresh = PagedCache(jnp.zeros((1, 1, spec.state)), table)
        one = batch._replace(sequences=0 * batch.positions)
        return super().recur(projected, weights, fresh, one, layer, 0, spec=spec, eps=eps)[0], cache.pages


class State(NamedTuple):
    """What a layer takes from those before it."""

    x: Array  # [T, D]
    shared: tuple[Array, ...]  # each cache group's last keys and values, if any layer shares them


class Forward(NamedTuple):
    tokens: Array
    states: list[State]  # after each layer


def _no_keys_and_values(spec: CacheSpec, length: int, is_shared: bool) -> Array:
    if is_shared and isinstance(spec, KeyValueSpec):
        return jnp.zeros((2, length, spec.kv_heads, spec.head_dim))
    return jnp.zeros(0)


class Differentiator:
    """Runs a layer at a time, so that only one is ever unpacked. Shapes: T tokens, D width, B dimensions."""

    def __init__(self, architecture: Architecture, arrays: dict[str, np.ndarray]) -> None:
        self._architecture = architecture
        self._config = architecture.config
        self._ops = _UncachedOps()
        tables = {name: arrays[name] for name in ("embedding", LAYER_TABLE) if name in arrays}
        self._weights = layer_parameters(architecture, jax.device_put(arrays)) | jax.device_put(tables)
        self._forward = jax.jit(self._layer, static_argnums=0, compiler_options=XLA_OPTIONS)
        self._backward = jax.jit(self._pull_back, static_argnums=0, compiler_options=XLA_OPTIONS)

    def outputs(self, tokens: Sequence[int]) -> Forward:
        config = self._config
        ids = jnp.asarray(tokens)
        is_shared = any(spec.kv == "shared" for spec in config.layers)
        shared = (_no_keys_and_values(spec, len(ids), is_shared) for spec in config.cache_groups)
        states = [State(self._embed(self._weights, ids), tuple(shared))]
        for index, spec in enumerate(config.layers):
            states.append(self._forward(spec, self._weights, index, ids, states[-1]))
        return Forward(ids, states[1:])

    def rows(self, outputs: Forward, dimensions: range, first_layer: int) -> np.ndarray:
        """Those rows of J, for the layers from `first_layer` to the last but one: [layers, B, D]."""
        tokens, states = outputs
        positions = slice(FIRST_POSITION, len(tokens) - 1)
        cotangents = jax.tree.map(
            lambda part: np.zeros((len(dimensions), *part.shape), np.float32), states[0]
        )
        cotangents.x[:, positions] = np.eye(len(dimensions), self._config.width, dimensions.start)[:, None]
        rows = []
        for index in range(len(states) - 1, first_layer, -1):
            spec = self._config.layers[index]
            cotangents = self._backward(spec, self._weights, index, tokens, states[index - 1], cotangents)
            rows.append(np.asarray(cotangents.x)[:, positions].mean(axis=1))
        return np.stack(rows[::-1])

    def _embed(self, weights: dict[str, Array], tokens: Array) -> Array:
        return self._ops.embed(weights["embedding"], tokens, len(tokens), scale=self._config.embedding_scale)

    def _layer(
        self, spec: LayerSpec, weights: dict[str, Array], index: Array, tokens: Array, state: State
    ) -> State:
        positions = jnp.arange(len(tokens))
        count = jnp.int32(len(tokens))
        batch = Batch(tokens, positions, positions, count, count)
        turns = rotations(self._config, self._ops, positions, count)
        inputs = Inputs(batch, state.shared, turns, self._embed(weights, tokens), weights.get(LAYER_TABLE))
        layer = DecoderLayer(self._architecture, self._ops, storage_of(weights)).bind({"params": weights})
        carry = layer(spec, Carry(index, *state), inputs)
        return State(carry.x, carry.pages)

    def _pull_back(
        self,
        spec: LayerSpec,
        weights: dict[str, Array],
        index: Array,
        tokens: Array,
        state: State,
        cotangents: State,
    ) -> State:
        _, transposed = jax.vjp(partial(self._layer, spec, weights, index, tokens), state)
        return jax.vmap(transposed)(cotangents)[0]
