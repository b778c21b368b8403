"""Per-layer embeddings: each token brings a small vector to each layer, which the stream gates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.norm import norm_weights
from gemma_engine.layers.weight import Weight

if TYPE_CHECKING:
    from jax import Array


def layer_embedding_weights(width: int, size: int) -> dict[str, Weight]:
    shapes = {"embedding_in": (size, width), "embedding_gate": (size, width), "embedding_out": (width, size)}
    matrices = {name: Weight({name: shape}, needs_q8=True) for name, shape in shapes.items()}
    return matrices | norm_weights(size, "embedding_norm")


def layer_embedding(layer: LayerContext, x: Array) -> Array:
    """Each layer works out its own part, so that a row which has stopped early costs nothing here either."""
    ops, config, tokens = layer.ops, layer.config, layer.tokens
    assert tokens
    stored = ops.embed(tokens.table, tokens.table_rows, layer.rows, scale=layer.spec.embedding_width**0.5)
    projected = linear(layer, tokens.embedded, "embedding_in")
    # The norm is of projected / sqrt(width), and that factor matters only to its epsilon.
    gains, eps = layer.weights["embedding_norm"], config.norm_eps * config.width
    own = ops.add_residual(stored, projected, gains, layer.index, layer.rows, eps=eps) * 0.5**0.5
    gated = ops.gate(linear(layer, x, "embedding_gate"), own, layer.rows, activation=config.activation)
    return linear(layer, gated, "embedding_out")
