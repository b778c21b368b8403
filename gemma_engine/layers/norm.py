"""Norms, alone or on the way into the residual stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.weight import Weight

if TYPE_CHECKING:
    from jax import Array


def norm_weights(size: int, *names: str) -> dict[str, Weight]:
    return {name: Weight({name: (size,)}, is_gain=True) for name in names}


def rms_norm(ctx: LayerContext, x: Array, name: str | None = None) -> Array:
    """With no name, it has no gain."""
    if name is None:
        ones = x.__array_namespace__().ones((1, x.shape[1]))
        return ctx.ops.rms_norm(x, ones, 0, ctx.rows, eps=ctx.config.norm_eps)
    return ctx.ops.rms_norm(x, ctx.weights[name], ctx.layer, ctx.rows, eps=ctx.config.norm_eps)


def layer_norm(ctx: LayerContext, x: Array, name: str, eps: float | None = None) -> Array:
    gains = ctx.weights[name]
    biases = ctx.weights[f"{name}_bias"]
    return ctx.ops.layer_norm(x, gains, biases, ctx.layer, ctx.rows, eps=eps or ctx.config.norm_eps)


def add_residual(ctx: LayerContext, x: Array, update: Array, norm: str | None = None) -> Array:
    """x + update, which first goes through the norm of that name, if any."""
    gains = ctx.weights[norm] if norm else None
    return ctx.ops.add_residual(x, update, gains, ctx.layer, ctx.rows, eps=ctx.config.norm_eps)
