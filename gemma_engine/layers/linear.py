"""Products with a layer's matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.weight import Weight
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def linear(layer: LayerContext, x: Array, name: str) -> Array:
    return layer.ops.linear(x, layer.weights[name], layer.index, layer.rows, layer.low_ranks.get(name))


def gated_mlp_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    return {
        "gate_up": Weight(dict.fromkeys(("gate", "up"), (spec.ffn_width, width)), interleaved=True),
        "down": Weight({"down": (width, spec.ffn_width)}),
    }


def gated_mlp(layer: LayerContext, x: Array) -> Array:
    weights, low_rank = layer.weights["gate_up"], layer.low_ranks.get("gate_up")
    gated = layer.ops.gated_linear(
        x, weights, layer.index, layer.rows, low_rank, activation=layer.config.activation
    )
    return linear(layer, gated, "down")
