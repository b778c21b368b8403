"""Gemma 3's layer, and the weights that it reads. `gemma-serve audit` proves that it only does arithmetic."""

from __future__ import annotations

from gemma_engine.layers import (
    DecoderContext,
    Lazy,
    PagedCache,
    Weight,
    add_residual,
    attention,
    attention_weights,
    gated_mlp,
    gated_mlp_weights,
    head_norm_weights,
    norm_weights,
    outputs_only,
    rms_norm,
)
from gemma_engine.types import LayerSpec


# syft-restrict: obfuscate-start
def layer_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
    return (
        attention_weights(width, spec)
        | gated_mlp_weights(width, spec)
        | norm_weights(width, "attention_norm", "ffn_norm", "post_attention_norm", "post_ffn_norm")
        | head_norm_weights(spec)
    )


def forward(ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
    given = rms_norm(ctx, x, "attention_norm")
    attended, cache = attention(ctx, given, cache, norms=("query_norm", "key_norm"))
    ctx = outputs_only(ctx)
    x = add_residual(ctx, x, attended, norm="post_attention_norm")
    update = gated_mlp(ctx, rms_norm(ctx, x, "ffn_norm"))
    return add_residual(ctx, x, update, norm="post_ffn_norm"), cache


# syft-restrict: obfuscate-end
