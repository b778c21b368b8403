"""Per-layer embeddings: each token brings a small vector to each layer, which the stream gates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.norm import norm_weights
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import Lazy

if TYPE_CHECKING:
    from jax import Array


def per_layer_embedding_weights(width: int, size: int) -> dict[str, Weight]:
    shapes = {"embedding_in": (size, width), "embedding_gate": (size, width), "embedding_out": (width, size)}
    matrices = {name: Weight({name: shape}, needs_q8=True) for name, shape in shapes.items()}
    return matrices | norm_weights(size, "embedding_norm")


def per_layer_embedding(ctx: DecoderContext, x: Lazy) -> Array:
    """Each layer works out its own part, so that a row which has stopped early costs nothing here either."""
    ops = ctx.ops
    config = ctx.config
    inputs = ctx.per_layer_inputs
    assert inputs and ctx.spec.per_layer_width
    stored = ops.embed(inputs.table, inputs.table_rows, ctx.rows, scale=ctx.spec.per_layer_width**0.5)
    projected = linear(ctx, inputs.embedded, "embedding_in")
    # The norm is of projected / sqrt(width), and that factor matters only to its epsilon.
    gains = ctx.weights["embedding_norm"]
    eps = config.norm_eps * config.width
    own = ops.scale(ops.add(stored, ops.rms_norm(projected, gains, ctx.layer, eps=eps)), 0.5**0.5)
    gated = ops.gate(linear(ctx, x, "embedding_gate"), own, activation=config.activation)
    return linear(ctx, gated, "embedding_out")
