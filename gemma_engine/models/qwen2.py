"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. Each brings its own chat template."""

from collections.abc import Mapping
from typing import Any

from gemma_engine.layers import Weight, attention_bias_weights
from gemma_engine.models.common import TensorNames
from gemma_engine.models.common.qwen_markup import QWEN_MARKUP
from gemma_engine.models.llama import Llama
from gemma_engine.types import LayerSpec


class Qwen2(Llama):
    name = "qwen2"
    title = "Qwen2.5"
    hf_model_types = ("qwen2",)
    hf_defaults: Mapping[str, Any] = {
        **Llama.hf_defaults,
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "eos_token_id": None,
    }
    tensor_names: Mapping[str, TensorNames] = {
        **Llama.tensor_names,
        "query_bias": TensorNames("layers.{}.self_attn.q_proj.bias", "blk.{}.attn_q.bias"),
        "key_bias": TensorNames("layers.{}.self_attn.k_proj.bias", "blk.{}.attn_k.bias"),
        "value_bias": TensorNames("layers.{}.self_attn.v_proj.bias", "blk.{}.attn_v.bias"),
    }
    gguf_pairs_rope_rows = False
    markup = QWEN_MARKUP

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        return super().layer_weights(width, spec) | attention_bias_weights(width, spec)


FAMILY = Qwen2()
