"""Llama, and the many models of its shape, such as SmolLM2. Each brings its own chat template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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
    norm_weights,
    outputs_only,
    rms_norm,
)
from gemma_engine.models.common import Family, TensorNames
from gemma_engine.types import LayerSpec


class Llama(Family):
    name = "llama"
    title = "Llama"
    hf_model_types: tuple[str, ...] = ("llama",)
    hf_defaults: Mapping[str, Any] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    tensor_names: Mapping[str, TensorNames] = {
        "embedding": TensorNames("embed_tokens.weight", "token_embd.weight"),
        "head": TensorNames("lm_head.weight", "output.weight"),
        "final_norm": TensorNames("norm.weight", "output_norm.weight"),
        "query": TensorNames("layers.{}.self_attn.q_proj.weight", "blk.{}.attn_q.weight"),
        "key": TensorNames("layers.{}.self_attn.k_proj.weight", "blk.{}.attn_k.weight"),
        "value": TensorNames("layers.{}.self_attn.v_proj.weight", "blk.{}.attn_v.weight"),
        "attention_out": TensorNames("layers.{}.self_attn.o_proj.weight", "blk.{}.attn_output.weight"),
        "gate": TensorNames("layers.{}.mlp.gate_proj.weight", "blk.{}.ffn_gate.weight"),
        "up": TensorNames("layers.{}.mlp.up_proj.weight", "blk.{}.ffn_up.weight"),
        "down": TensorNames("layers.{}.mlp.down_proj.weight", "blk.{}.ffn_down.weight"),
        "attention_norm": TensorNames("layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight"),
        "ffn_norm": TensorNames("layers.{}.post_attention_layernorm.weight", "blk.{}.ffn_norm.weight"),
    }
    gguf_pairs_rope_rows = True
    lens_bands: Mapping[tuple[int, int], tuple[int, int]] = {(30, 576): (19, 26)}  # SmolLM2-135M

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        norms = norm_weights(width, "attention_norm", "ffn_norm")
        return attention_weights(width, spec) | gated_mlp_weights(width, spec) | norms

    def forward(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        update, cache = self.mix(ctx, rms_norm(ctx, x, "attention_norm"), cache)
        ctx = outputs_only(ctx)
        x = add_residual(ctx, x, update)
        update = gated_mlp(ctx, rms_norm(ctx, x, "ffn_norm"))
        return add_residual(ctx, x, update), cache

    def mix(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        """The block in which a token sees earlier ones. It is where Llama's descendants differ from it."""
        return attention(ctx, x, cache)


FAMILY = Llama()
