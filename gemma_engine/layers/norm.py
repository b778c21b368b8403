"""RMS norms, alone or on the way into the residual stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.weight import Weight

if TYPE_CHECKING:
    from jax import Array


def norm_weights(size: int, *names: str) -> dict[str, Weight]:
    return {name: Weight({name: (size,)}, is_gain=True) for name in names}


def rms_norm(layer: LayerContext, x: Array, name: str) -> Array:
    return layer.ops.rms_norm(x, layer.weights[name], layer.index, layer.rows, eps=layer.config.norm_eps)


def add_residual(layer: LayerContext, x: Array, update: Array, norm: str | None = None) -> Array:
    """x + update, which first goes through the norm of that name, if any."""
    gains = layer.weights[norm] if norm else None
    return layer.ops.add_residual(x, update, gains, layer.index, layer.rows, eps=layer.config.norm_eps)
