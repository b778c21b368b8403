"""Gemma 4's text model: Gemma 3's layer with larger heads where there is no window, and by size with
per-layer embeddings and shared keys and values (E2B, E4B), or keys as values (the rest), or experts (26B).
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemma_engine.layers import (
    LayerContext,
    Weight,
    add_residual,
    attention,
    attention_weights,
    expert_weights,
    gated_mlp,
    gated_mlp_weights,
    layer_embedding,
    layer_embedding_weights,
    linear,
    mixture_of_experts,
    norm_weights,
    rms_norm,
)
from gemma_engine.models.common import Family, GgufHeader, HfSettings, Preset, TensorNames
from gemma_engine.models.common.gemma_tokenizer import gemma_format, gemma_tokenizer
from gemma_engine.models.gemma3 import Gemma3
from gemma_engine.models.gemma4.chat import MARKUP, SPECIAL_TOKENS, TURN_MARKERS, Gemma4Format, mended
from gemma_engine.models.gemma4.config import HF_DEFAULTS, NAME, config_from_gguf, config_from_hf
from gemma_engine.models.gemma4.presets import PRESETS
from gemma_engine.models.gemma4.tensor_names import TENSOR_NAMES
from gemma_engine.models.gemma4.vision import EMBEDDER, TOWER
from gemma_engine.text import Tokenizer
from gemma_engine.text.byte_vocabulary import ByteVocabulary
from gemma_engine.text.chat import ChatFormat
from gemma_engine.text.json_vocabulary import JsonVocabulary, unsplit_json_from_gguf
from gemma_engine.text.loading import folder_template, folder_vocabulary, gguf_template, reading
from gemma_engine.text.template import JinjaFormat
from gemma_engine.text.vocabulary import Vocabulary
from gemma_engine.types import LayerSpec, ModelConfig

if TYPE_CHECKING:
    from jax import Array


class Gemma4(Family):
    name = NAME
    title = "Gemma 4"
    hf_model_types: tuple[str, ...] = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    hf_defaults = HF_DEFAULTS
    tensor_names: Mapping[str, TensorNames] = TENSOR_NAMES
    defaults = Gemma3.defaults
    stop_tokens = frozenset(SPECIAL_TOKENS[end] for end in ("<eos>", "<turn|>", "<|tool_response>"))
    markup = MARKUP
    visions = (TOWER, EMBEDDER)
    tokenizer_bytes_per_token = 1000  # it has two merges for each
    presets: Mapping[str, Preset] = PRESETS

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        head_norm = Weight({"query_norm": (spec.head_dim,)}, typical=spec.head_dim**-0.5)  # it scales q . k
        weights = (
            attention_weights(width, spec)
            | gated_mlp_weights(width, spec)
            | norm_weights(width, "attention_norm", "ffn_norm", "post_attention_norm", "post_ffn_norm")
            | {"query_norm": head_norm, "output_scale": Weight({"output_scale": (1,)})}
        )
        if spec.kv != "shared":
            weights |= norm_weights(spec.head_dim, "key_norm")
        if spec.experts:
            weights |= expert_weights(width, spec.experts)
            weights |= norm_weights(
                width, "router_norm", "experts_norm", "post_dense_norm", "post_experts_norm"
            )
        if spec.embedding_width:
            weights |= layer_embedding_weights(width, spec.embedding_width)
            weights |= norm_weights(width, "post_embedding_norm")
        return weights

    def layer(self, layer: LayerContext, x: Array) -> Array:
        qkv = linear(layer, rms_norm(layer, x, "attention_norm"), "qkv")
        norms = "query_norm", "query_norm" if layer.spec.kv == "shared" else "key_norm"  # it has no keys
        attended = attention(layer, qkv, norms, normalises_values=True)
        x = add_residual(layer, x, attended, norm="post_attention_norm")

        update = gated_mlp(layer, rms_norm(layer, x, "ffn_norm"))
        if layer.spec.experts:
            given, routed_by = rms_norm(layer, x, "experts_norm"), rms_norm(layer, x, "router_norm")
            mixed = mixture_of_experts(layer, given, routed_by, score_scale=layer.config.width**-0.5)
            update = add_residual(
                layer, rms_norm(layer, update, "post_dense_norm"), mixed, "post_experts_norm"
            )
        x = add_residual(layer, x, update, norm="post_ffn_norm")

        if layer.spec.embedding_width:
            x = add_residual(layer, x, layer_embedding(layer, x), norm="post_embedding_norm")
        return x * layer.weights["output_scale"][layer.index]

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        return config_from_hf(settings)

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        return config_from_gguf(header)

    def tokenizer_from_folder(self, folder: Path, config: ModelConfig) -> Tokenizer:
        with reading(f"the tokenizer in {folder}"):
            return _tokenizer(folder_vocabulary(folder, MARKUP.markers), folder_template(folder), config)

    def tokenizer_from_gguf(self, metadata: Mapping[str, Any], config: ModelConfig) -> Tokenizer:
        with reading("the GGUF file's tokenizer"):
            vocabulary = JsonVocabulary(unsplit_json_from_gguf(metadata), MARKUP.markers)
            return _tokenizer(vocabulary, gguf_template(metadata), config)

    def chat_format(self, template: JinjaFormat) -> ChatFormat:
        return mended(gemma_format(template))

    def byte_tokenizer(self, config: ModelConfig) -> Tokenizer:
        return _tokenizer(ByteVocabulary(SPECIAL_TOKENS), None, config)


def _tokenizer(vocabulary: Vocabulary, template: JinjaFormat | None, config: ModelConfig) -> Tokenizer:
    is_large = not config.layers[0].embedding_width
    chat_format = FAMILY.chat_format(template) if template else Gemma4Format(writes_empty_thought=is_large)
    return gemma_tokenizer(vocabulary, TURN_MARKERS, chat_format, MARKUP)


FAMILY = Gemma4()
