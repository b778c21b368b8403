"""Products with a layer's matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext, LayerContext
from gemma_engine.layers.weight import Weight
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def linear(ctx: LayerContext, x: Array, name: str, gelu: bool = False) -> Array:
    """With the matrix's bias, if it has one. `gelu` is applied together with a bias."""
    x = ctx.ops.linear(x, ctx.weights[name], ctx.layer, ctx.rows, ctx.loras.get(name))
    biases = ctx.weights.get(f"{name}_bias")
    return x if biases is None else ctx.ops.add_bias(x, biases, ctx.layer, ctx.rows, gelu=gelu)


def gated_mlp_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    return {
        "gate_up": Weight(dict.fromkeys(("gate", "up"), (spec.ffn_width, width)), interleaved=True),
        "down": Weight({"down": (width, spec.ffn_width)}),
    }


def gated_mlp(ctx: DecoderContext, x: Array) -> Array:
    weights = ctx.weights["gate_up"]
    loras = ctx.loras.get("gate_up")
    gated = ctx.ops.gated_linear(x, weights, ctx.layer, ctx.rows, loras, activation=ctx.config.activation)
    return linear(ctx, gated, "down")
