"""The derivatives of the last block's output by the earlier ones', on one text, with the reference ops."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.model.decoder import Block, Carry, decoder_variables, layer_table, rope_frequencies
from gemma_engine.model.programs import XLA_OPTIONS
from gemma_engine.ops import Batch, Pools, Site
from gemma_engine.ops.reference import ReferenceOps, split_heads
from gemma_engine.spec import ModelConfig

FIRST_POSITION = 16  # the earlier ones act as attention sinks, and are unlike the rest


class _UncachedOps(ReferenceOps):
    """All rows are one text. Differentiating through pages would cost more than all the products."""

    def attend(
        self, qkv: Array, pools: Pools, batch: Batch, is_local: Array, at: Site, *, window: int, scale: float
    ) -> tuple[Array, Pools]:
        _, _, kv_heads, _, _, head_dim = pools.local.shape
        distance = batch.positions[:, None] - batch.positions
        visible = (distance >= 0) & ((distance < window) | (is_local == 0))
        queries, keys, values = split_heads(qkv, kv_heads, head_dim)
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible, scale=scale)
        return attended.reshape(len(qkv), -1), pools


class Differentiator:
    """Runs a block at a time, so that only one is ever unpacked. Shapes: T tokens, D width, B dimensions."""

    def __init__(self, config: ModelConfig, arrays: dict[str, np.ndarray]) -> None:
        self._config = config
        self._ops = _UncachedOps()
        self._weights = decoder_variables(jax.device_put(arrays))["params"]
        self._forward = jax.jit(self._block, compiler_options=XLA_OPTIONS)
        self._backward = jax.jit(self._pull_back, compiler_options=XLA_OPTIONS)

    def outputs(self, tokens: Sequence[int]) -> list[Array]:
        """Each block's, [T, D]."""
        table, scale = self._weights["embedding"], self._config.embedding_scale
        outputs = [self._ops.embed(table, jnp.asarray(tokens), len(tokens), scale=scale)]
        for layer in range(self._config.layers):
            outputs.append(self._forward(self._weights["blocks"], outputs[-1], layer))
        return outputs[1:]

    def rows(self, outputs: list[Array], dimensions: range, first_layer: int) -> np.ndarray:
        """Those rows of J, for the layers from `first_layer` to the last but one: [layers, B, D]."""
        positions = slice(FIRST_POSITION, len(outputs[0]) - 1)
        cotangents = np.zeros((len(dimensions), *outputs[0].shape), np.float32)
        cotangents[:, positions] = np.eye(len(dimensions), self._config.width, dimensions.start)[:, None]
        rows = []
        for layer in range(self._config.layers - 1, first_layer, -1):
            cotangents = np.asarray(
                self._backward(self._weights["blocks"], outputs[layer - 1], layer, cotangents)
            )
            rows.append(cotangents[:, positions].mean(axis=1))
        return np.stack(rows[::-1])

    def _block(self, weights: dict[str, Array], x: Array, layer: Array) -> Array:
        config, positions, count = self._config, jnp.arange(len(x)), jnp.int32(len(x))
        no_pages = jnp.zeros((0, 0, config.kv_heads, 0, 0, config.head_dim))
        carry, _ = Block(config, self._ops).apply(
            {"params": weights},
            Carry(x, Pools(no_pages, no_pages), None),
            jax.tree.map(lambda column: column[layer], layer_table(config)),
            Batch(positions, positions, positions, no_pages, count, count),
            self._ops.rotations(positions, rope_frequencies(config), count),
        )
        return carry[0]

    def _pull_back(self, weights: dict[str, Array], x: Array, layer: Array, cotangents: Array) -> Array:
        _, transposed = jax.vjp(lambda x: self._block(weights, x, layer), x)
        return jax.vmap(transposed)(cotangents)[0]
