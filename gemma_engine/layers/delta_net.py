"""A gated DeltaNet: in place of keys and values for every token, each head keeps one matrix of state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext, outputs_only
from gemma_engine.layers.linear import linear
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import DeltaWeights, Lazy, PagedCache
from gemma_engine.types import Recurrence

if TYPE_CHECKING:
    from jax import Array


def delta_net_weights(width: int, spec: Recurrence) -> dict[str, Weight]:
    heads = spec.value_heads
    values = spec.value_heads * spec.value_dim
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


def delta_net(ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Array, PagedCache]:
    assert ctx.spec.recurrence
    vectors = (ctx.weights[f"delta_{name}"] for name in ("convolution", "rate", "rate_bias", "norm"))
    output, states = ctx.ops.recur(
        (linear(ctx, x, "delta_in"), linear(ctx, x, "delta_decay"), linear(ctx, x, "delta_write")),
        DeltaWeights(*vectors),
        cache,
        ctx.batch,
        ctx.layer,
        ctx.layer_in_cache,
        spec=ctx.spec.recurrence,
        eps=ctx.config.norm_eps,
    )
    return linear(outputs_only(ctx), output, "delta_out"), cache._replace(pages=states)
