"""One decoder for Gemma 3, Llama and Qwen3. Shapes: T rows of the step, D width, H head size."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.ops import Batch, Ops, Pools, Site
from gemma_engine.spec import ModelConfig


class Layer(NamedTuple):
    """All that the scan slices for each layer. The weights stay whole, and ops index them."""

    index_in_stack: Array
    index_in_pool: Array
    is_local: Array


class Carry(NamedTuple):
    x: Array  # [T, D], the residual stream
    pools: Pools
    states: Array | None  # [C, D], the block outputs that `Batch.cells` asks for


class Block(nn.Module):
    config: ModelConfig
    ops: Ops

    def __call__(self, carry: Carry, layer: Layer, batch: Batch, rotations: Array) -> tuple[Carry, None]:
        config, ops, eps = self.config, self.ops, self.config.norm_eps
        weights = self.variables["params"]  # the optional norms are absent where a family has none
        x, pools, states = carry

        at = Site(layer.index_in_stack, batch.rows)
        qkv = ops.linear(ops.rms_norm(x, weights["attention_norm"], at, eps=eps), weights["qkv"], at)
        qk_gains = weights.get("query_norm"), weights.get("key_norm")
        qkv = ops.rotate(qkv, rotations, *qk_gains, layer.is_local, at, kv_heads=config.kv_heads, eps=eps)

        # In the last layer, a row that nobody reads has only to leave its key and value.
        at = Site(at.layer, jnp.where(at.layer == config.layers - 1, batch.read_rows, batch.rows))
        in_pool = Site(layer.index_in_pool, at.rows)
        attended, pools = ops.attend(
            qkv, pools, batch, layer.is_local, in_pool, window=config.window, scale=config.query_scale
        )
        update = ops.linear(attended, weights["attention_out"], at)
        x = ops.add_residual(x, update, weights.get("post_attention_norm"), at, eps=eps)

        normed = ops.rms_norm(x, weights["ffn_norm"], at, eps=eps)
        gated = ops.gated_linear(normed, weights["gate_up"], at, activation=config.activation)
        update = ops.linear(gated, weights["down"], at)
        x = ops.add_residual(x, update, weights.get("post_ffn_norm"), at, eps=eps)

        if batch.edits and batch.cells and states is not None:
            x = ops.edit(x, batch, batch.edits, at)
            states = ops.record(states, x, batch.cells, at)
        return Carry(x, pools, states), None


class Decoder(nn.Module):
    """Tokens to the input of the output head, as `x`, valid for the first `batch.read_rows`."""

    config: ModelConfig
    ops: Ops

    @nn.compact
    def __call__(self, batch: Batch, pools: Pools) -> Carry:
        config, ops, weights = self.config, self.ops, self.variables["params"]
        x = ops.embed(weights["embedding"], batch.tokens, batch.rows, scale=config.embedding_scale)
        rotations = ops.rotations(batch.positions, rope_frequencies(config), batch.rows)
        states = jnp.zeros((len(batch.cells.places), config.width)) if batch.cells else None

        blocks = nn.scan(
            Block,
            variable_broadcast="params",
            in_axes=(0, nn.broadcast, nn.broadcast),
            check_constancy_invariants=False,
        )(config, ops, name="blocks")
        carry, _ = blocks(Carry(x, pools, states), layer_table(config), batch, rotations)

        read = Site(0, batch.read_rows)
        return carry._replace(x=ops.rms_norm(carry.x, weights["final_norm"], read, eps=config.norm_eps))


def decoder_variables(weights: dict[str, Array]) -> dict[str, dict]:
    """A checkpoint's flat arrays, as the tree that `Decoder.apply` takes."""
    own = {name: weights[name] for name in ("embedding", "final_norm")}
    blocks = {name: array for name, array in weights.items() if name not in (*own, "head", "screen")}
    return {"params": {**own, "blocks": blocks}}


def rope_frequencies(config: ModelConfig) -> Array:
    """[global or local, H / 2]"""
    exponents = np.arange(0, config.head_dim, 2) / config.head_dim
    ropes = config.rope, config.local_rope or config.rope
    return jnp.asarray(np.array([rope.base**-exponents / rope.divisors for rope in ropes], np.float32))


def layer_table(config: ModelConfig) -> Layer:
    index = np.arange(config.layers)
    is_local = np.isin(index, config.local_layers)
    index_in_pool = np.where(is_local, np.cumsum(is_local), np.cumsum(~is_local)) - 1
    return Layer(*(jnp.asarray(column, jnp.int32) for column in (index, index_in_pool, is_local)))
