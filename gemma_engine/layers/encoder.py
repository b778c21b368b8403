"""What an encoder such as BERT does to its tokens' embeddings before its first layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.norm import layer_norm
from gemma_engine.layers.weight import Axis, Weight, biased_weights, padded_weights
from gemma_engine.ops import Batch
from gemma_engine.types import Encoder

if TYPE_CHECKING:
    from jax import Array


def encoder_weights(width: int, encoder: Encoder) -> dict[str, Weight]:
    columns = Axis.of(width)
    weights = biased_weights((columns,), "embedding_norm")
    for name, rows in (("positions", encoder.positions), ("token_types", encoder.token_types)):
        weights |= padded_weights((Axis.of(rows), columns), name, is_sensitive=True, share_read=0)
    return weights


def enter_encoder(ctx: LayerContext, x: Array, batch: Batch, encoder: Encoder) -> Array:
    ops = ctx.ops
    assert batch.token_types is not None
    types = ops.embed(ctx.weights["token_types"], batch.token_types, ctx.rows, scale=1)
    places = batch.positions + encoder.first_position
    positions = ops.embed(ctx.weights["positions"], places, ctx.rows, scale=1)
    return ops.evaluate(layer_norm(ctx, ops.add(ops.add(x, types), positions), "embedding_norm"), ctx.rows)
