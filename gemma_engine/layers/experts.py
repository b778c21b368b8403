"""A mixture of gated MLPs, of which a router chooses a few for each token."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import Lazy
from gemma_engine.types import Experts

if TYPE_CHECKING:
    from jax import Array


def expert_weights(width: int, experts: Experts) -> dict[str, Weight]:
    """A layer's experts are one tall matrix, so they are packed and quantised as any other is."""
    count = experts.count
    share = experts.chosen / experts.count
    gate_up = dict.fromkeys(("experts_gate", "experts_up"), (count * experts.width, width))
    return {
        "router": Weight({"router": (count, width)}, is_sensitive=True),  # rounding would change its choices
        "expert_scales": Weight({"expert_scales": (count,)}),
        "experts_gate_up": Weight(gate_up, interleaved=True, experts=count, share_read=share),
        "experts_down": Weight(
            {"experts_down": (count * width, experts.width)}, experts=count, share_read=share
        ),
    }


def mixture_of_experts(ctx: DecoderContext, x: Lazy, routed_by: Lazy, score_scale: float) -> Array:
    ops = ctx.ops
    weights = ctx.weights
    experts = ctx.spec.experts
    assert experts
    scores = linear(replace(ctx, ops=ops.precise), routed_by, "router")
    routes = ops.route(
        scores, weights["expert_scales"], ctx.layer, ctx.rows, chosen=experts.chosen, scale=score_scale
    )
    return ops.mix_experts(
        x,
        routes,
        weights["experts_gate_up"],
        weights["experts_down"],
        ctx.layer,
        ctx.rows,
        experts=experts.count,
        activation=ctx.config.activation,
    )
