"""Dense Qwen3: Llama with a norm on each head's queries and keys. It brings its own chat template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gemma_engine.layers import DecoderContext, Lazy, PagedCache, Weight, attention, head_norm_weights
from gemma_engine.models.common import TensorNames
from gemma_engine.models.common.qwen_markup import QWEN_MARKUP
from gemma_engine.models.llama import Llama
from gemma_engine.types import LayerSpec


class Qwen3(Llama):
    name = "qwen3"
    title = "dense Qwen3"
    hf_model_types: tuple[str, ...] = ("qwen3",)
    hf_defaults: Mapping[str, Any] = {
        **Llama.hf_defaults,
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 32_768,
        "eos_token_id": None,
    }
    tensor_names: Mapping[str, TensorNames] = {
        **Llama.tensor_names,
        "query_norm": TensorNames("layers.{}.self_attn.q_norm.weight", "blk.{}.attn_q_norm.weight"),
        "key_norm": TensorNames("layers.{}.self_attn.k_norm.weight", "blk.{}.attn_k_norm.weight"),
    }
    gguf_pairs_rope_rows = False
    markup = QWEN_MARKUP

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        return super().layer_weights(width, spec) | head_norm_weights(spec)

    def mix(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        return attention(ctx, x, cache, norms=("query_norm", "key_norm"))


FAMILY = Qwen3()
