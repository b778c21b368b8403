"""Norms, alone or on the way into the residual stream."""

from __future__ import annotations

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import Lazy


def norm_weights(size: int, *names: str) -> dict[str, Weight]:
    return {name: Weight({name: (size,)}, is_gain=True) for name in names}


def rms_norm(ctx: LayerContext, x: Lazy, name: str | None = None) -> Lazy:
    """With no name, it has no gain."""
    return ctx.ops.rms_norm(x, ctx.weights[name] if name else None, ctx.layer, eps=ctx.config.norm_eps)


def layer_norm(ctx: LayerContext, x: Lazy, name: str, eps: float | None = None) -> Lazy:
    gains = ctx.weights[name]
    biases = ctx.weights[f"{name}_bias"]
    return ctx.ops.layer_norm(x, gains, biases, ctx.layer, eps=eps or ctx.config.norm_eps)


def add_residual(ctx: LayerContext, x: Lazy, update: Lazy, norm: str | None = None) -> Lazy:
    """x + update, which first goes through the norm of that name, if any."""
    return ctx.ops.add(x, rms_norm(ctx, update, norm) if norm else update)
