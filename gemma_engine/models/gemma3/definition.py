"""Gemma 3's layer, and the weights that it reads. `gemma-serve audit` proves that it only does arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemma_engine.layers import (
    LayerContext,
    Weight,
    add_residual,
    attention,
    attention_weights,
    gated_mlp,
    gated_mlp_weights,
    head_norm_weights,
    linear,
    norm_weights,
    rms_norm,
)
from gemma_engine.types import LayerSpec

if TYPE_CHECKING:
    from jax import Array


# syft-restrict: obfuscate-start
def layer_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    return (
        attention_weights(width, spec)
        | gated_mlp_weights(width, spec)
        | norm_weights(width, "attention_norm", "ffn_norm", "post_attention_norm", "post_ffn_norm")
        | head_norm_weights(spec)
    )


def run_layer(layer: LayerContext, x: Array) -> Array:
    qkv = linear(layer, rms_norm(layer, x, "attention_norm"), "qkv")
    attended = attention(layer, qkv, norms=("query_norm", "key_norm"))
    x = add_residual(layer, x, attended, norm="post_attention_norm")
    update = gated_mlp(layer, rms_norm(layer, x, "ffn_norm"))
    return add_residual(layer, x, update, norm="post_ffn_norm")


# syft-restrict: obfuscate-end
