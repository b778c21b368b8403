"""Products with a layer's matrices."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext, LayerContext
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import Lazy
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def linear(ctx: LayerContext, x: Lazy, name: str) -> Array:
    return ctx.ops.linear(x, ctx.weights[name], ctx.layer, ctx.rows, ctx.loras.get(name))


def biased_linear(ctx: LayerContext, x: Lazy, name: str) -> Lazy:
    return ctx.ops.add_bias(linear(ctx, x, name), ctx.weights[f"{name}_bias"], ctx.layer)


def joined(ctx: LayerContext, parts: Iterable[Lazy]) -> Lazy:
    """Side by side, as if one product had given them all."""
    return reduce(ctx.ops.join, parts)


def gated_mlp_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    return {
        "gate_up": Weight(dict.fromkeys(("gate", "up"), (spec.ffn_width, width)), interleaved=True),
        "down": Weight({"down": (width, spec.ffn_width)}),
    }


def gated_mlp(ctx: DecoderContext, x: Lazy) -> Array:
    gate_up, down = ctx.linear("gate_up"), ctx.linear("down")
    return ctx.ops.gated_mlp(x, gate_up, down, ctx.layer, ctx.rows, activation=ctx.config.activation)
