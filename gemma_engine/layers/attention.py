"""Attention with RoPE and grouped queries, over the paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext
from gemma_engine.layers.norm import norm_weights
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import AttentionWeights, Lazy, PagedCache, Turning
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def attention_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    # A tied matrix is packed twice. It is a hundredth of its layer, and every kernel then sees one layout.
    roles = {"own": ("key", "value"), "tied": ("key", "key_as_value"), "shared": ()}[spec.kv]
    return {
        "qkv": Weight({"query": (queries, width)} | dict.fromkeys(roles, (keys, width))),
        "attention_out": Weight({"attention_out": (width, queries)}),
    }


def attention_bias_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    """Of the queries, keys and values."""
    parts = attention_weights(width, spec)["qkv"].parts
    return {"qkv_bias": Weight({f"{role}_bias": (outputs,) for role, (outputs, _) in parts.items()})}


def head_norm_weights(spec: LayerSpec) -> dict[str, Weight]:
    return norm_weights(spec.head_dim, "query_norm", "key_norm")


def attention(
    ctx: DecoderContext,
    x: Lazy,
    cache: PagedCache,
    norms: tuple[str, str] | None = None,
    normalises_values: bool = False,
    gates: Array | None = None,
) -> tuple[Array, PagedCache]:
    """Caches the keys and values of all rows, and attends for the output rows.

    `norms` names those of the queries and the keys. The sigmoid of any `gates` scales what the heads found.
    """
    weights = AttentionWeights(
        ctx.linear("qkv"), ctx.linear("attention_out"), ctx.weights.get("qkv_bias"), gates
    )
    gains = (ctx.weights[norms[0]], ctx.weights[norms[1]]) if norms else None
    attended, pages = ctx.ops.self_attention(
        x,
        weights,
        Turning(ctx.rotations, gains, normalises_values, ctx.config.norm_eps),
        cache,
        ctx.batch,
        layers=(ctx.layer, ctx.layer_in_cache),
        rows=ctx.output_rows,
        spec=ctx.spec,
    )
    return attended, cache._replace(pages=pages)
