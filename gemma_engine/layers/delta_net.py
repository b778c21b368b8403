"""A gated DeltaNet: in place of keys and values for every token, each head keeps one matrix of state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import DeltaWeights
from gemma_engine.types import Recurrence

if TYPE_CHECKING:
    from jax import Array


def delta_net_weights(width: int, spec: Recurrence) -> dict[str, Weight]:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    shapes = {
        "delta_out": (width, values),
        "delta_convolution": (spec.channels, 1, spec.taps),
        "delta_rate_bias": (heads,),
        "delta_norm": (spec.value_dim,),
    }
    return {
        "delta_in": Weight({"delta_qkv": (spec.channels, width), "delta_gate": (values, width)}),
        "delta_decay": Weight({"delta_decay": (heads, width)}, needs_q8=True),
        "delta_write": Weight({"delta_write": (heads, width)}, needs_q8=True),
        "delta_rate": Weight({"delta_rate": (heads,)}, typical=-0.1),
    } | {name: Weight({name: shape}) for name, shape in shapes.items()}


def delta_net(layer: LayerContext, x: Array) -> Array:
    assert layer.spec.recurrence
    vectors = (layer.weights[f"delta_{name}"] for name in ("convolution", "rate", "rate_bias", "norm"))
    output, states = layer.ops.recur(
        (linear(layer, x, "delta_in"), linear(layer, x, "delta_decay"), linear(layer, x, "delta_write")),
        DeltaWeights(*vectors),
        layer.cache,
        layer.batch,
        layer.index,
        layer.index_in_cache,
        spec=layer.spec.recurrence,
        eps=layer.config.norm_eps,
    )
    layer.cache, layer.rows = layer.cache._replace(pages=states), layer.output_rows
    return linear(layer, output, "delta_out")
