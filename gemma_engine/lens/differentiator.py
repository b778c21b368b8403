"""The derivatives of the last layer's output by the earlier ones', on one text, with the reference ops."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.execution.programs import XLA_OPTIONS
from gemma_engine.layers import Architecture
from gemma_engine.layers.decoder import (
    Carry,
    DecoderLayer,
    Inputs,
    layer_parameters,
    rotations,
)
from gemma_engine.ops import Batch, Int, PagedCache
from gemma_engine.ops.reference import ReferenceOps, is_visible, split_heads
from gemma_engine.types import LayerSpec

FIRST_POSITION = 16  # the earlier ones act as attention sinks, and are unlike the rest


class _UncachedOps(ReferenceOps):
    """All rows are one text. Differentiating through pages would cost more than all the products."""

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        visible = is_visible(batch.positions[:, None] - batch.positions, spec.window)
        queries, keys, values = split_heads(qkv, spec.kv_heads, spec.head_dim)
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible, scale=spec.query_scale)
        return attended.reshape(len(qkv), -1), cache.pages


class Differentiator:
    """Runs a layer at a time, so that only one is ever unpacked. Shapes: T tokens, D width, B dimensions."""

    def __init__(self, architecture: Architecture, arrays: dict[str, np.ndarray]) -> None:
        self._architecture, self._config = architecture, architecture.config
        self._ops = _UncachedOps()
        self._embedding = jax.device_put(arrays["embedding"])
        self._weights = layer_parameters(architecture, jax.device_put(arrays))
        self._forward = jax.jit(self._layer, static_argnums=0, compiler_options=XLA_OPTIONS)
        self._backward = jax.jit(self._pull_back, static_argnums=0, compiler_options=XLA_OPTIONS)

    def outputs(self, tokens: Sequence[int]) -> list[Array]:
        """Each layer's, [T, D]."""
        scale = self._config.embedding_scale
        outputs = [self._ops.embed(self._embedding, jnp.asarray(tokens), len(tokens), scale=scale)]
        for index, spec in enumerate(self._config.layers):
            outputs.append(self._forward(spec, self._weights, index, outputs[-1]))
        return outputs[1:]

    def rows(self, outputs: list[Array], dimensions: range, first_layer: int) -> np.ndarray:
        """Those rows of J, for the layers from `first_layer` to the last but one: [layers, B, D]."""
        positions = slice(FIRST_POSITION, len(outputs[0]) - 1)
        cotangents = np.zeros((len(dimensions), *outputs[0].shape), np.float32)
        cotangents[:, positions] = np.eye(len(dimensions), self._config.width, dimensions.start)[:, None]
        rows = []
        for index in range(len(outputs) - 1, first_layer, -1):
            spec = self._config.layers[index]
            cotangents = np.asarray(
                self._backward(spec, self._weights, index, outputs[index - 1], cotangents)
            )
            rows.append(cotangents[:, positions].mean(axis=1))
        return np.stack(rows[::-1])

    def _layer(self, spec: LayerSpec, weights: dict[str, Array], index: Array, x: Array) -> Array:
        positions, count = jnp.arange(len(x)), jnp.int32(len(x))
        batch = Batch(positions, positions, positions, count, count)
        no_cache = (jnp.zeros(0),) * len(self._config.cache_groups)
        inputs = Inputs(batch, no_cache, rotations(self._config, self._ops, batch))
        layer = DecoderLayer(self._architecture, self._ops).bind({"params": weights})
        return layer(spec, Carry(index, x, no_cache, None), inputs).x

    def _pull_back(
        self, spec: LayerSpec, weights: dict[str, Array], index: Array, x: Array, cotangents: Array
    ) -> Array:
        _, transposed = jax.vjp(partial(self._layer, spec, weights, index), x)
        return jax.vmap(transposed)(cotangents)[0]
