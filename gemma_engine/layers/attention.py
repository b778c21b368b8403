"""Causal attention with RoPE and grouped queries, over the paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.weight import Weight
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def attention_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return {
        "qkv": Weight({"query": (queries, width), "key": (keys, width), "value": (keys, width)}),
        "attention_out": Weight({"attention_out": (width, queries)}),
    }


def attention(layer: LayerContext, qkv: Array, norms: tuple[str, str] | None = None) -> Array:
    """From the product with "qkv" to that with "attention_out". `norms` names the queries' and the keys'."""
    ops, spec, eps = layer.ops, layer.spec, layer.config.norm_eps
    gains = (layer.weights[norms[0]], layer.weights[norms[1]]) if norms else None
    qkv = ops.rotate(qkv, layer.rotations, gains, layer.index, layer.rows, kv_heads=spec.kv_heads, eps=eps)

    layer.rows = layer.output_rows  # the other rows have only to leave their keys and values
    attended, pages = ops.attend(qkv, layer.cache, layer.batch, layer.index_in_cache, layer.rows, spec=spec)
    layer.cache = layer.cache._replace(pages=pages)
    return linear(layer, attended, "attention_out")
