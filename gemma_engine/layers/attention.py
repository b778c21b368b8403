"""Attention with RoPE and grouped queries, over the paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.linear import linear
from gemma_engine.layers.norm import norm_weights
from gemma_engine.layers.weight import Weight
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


def attention_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    # A tied matrix is packed twice. It is a hundredth of its layer, and every kernel then sees one layout.
    roles = {"own": ("key", "value"), "tied": ("key", "key_as_value"), "shared": ()}[spec.kv]
    return {
        "qkv": Weight({"query": (queries, width)} | dict.fromkeys(roles, (keys, width))),
        "attention_out": Weight({"attention_out": (width, queries)}),
    }


def head_norm_weights(spec: LayerSpec) -> dict[str, Weight]:
    return norm_weights(spec.head_dim, "query_norm", "key_norm")


def attention(
    layer: LayerContext,
    qkv: Array,
    norms: tuple[str, str] | None = None,
    normalises_values: bool = False,
    gates: Array | None = None,
) -> Array:
    """From the product with "qkv" to that with "attention_out". `norms` names the queries' and the keys'.

    The sigmoid of any `gates` scales what the heads have found.
    """
    ops, spec = layer.ops, layer.spec
    qkv = ops.rotate(
        qkv,
        layer.rotations,
        (layer.weights[norms[0]], layer.weights[norms[1]]) if norms else None,
        layer.index,
        layer.rows,
        kv_heads=0 if spec.kv == "shared" else spec.kv_heads,
        normalises_values=normalises_values,
        eps=layer.config.norm_eps,
        head_dim=spec.head_dim,
    )

    layer.rows = layer.output_rows  # the other rows have only to leave their keys and values
    attended, pages = ops.attend(qkv, layer.cache, layer.batch, layer.index_in_cache, layer.rows, spec=spec)
    layer.cache = layer.cache._replace(pages=pages)
    if gates is not None:
        attended = ops.gate(gates, attended, layer.rows, activation="sigmoid")
    return linear(layer, attended, "attention_out")
