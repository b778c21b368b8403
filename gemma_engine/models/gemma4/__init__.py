"""Gemma 4's text model: Gemma 3's layer with larger heads where there is no window, and by size with
per-layer embeddings and shared keys and values (E2B, E4B), or keys as values (the rest), or experts (26B).
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemma_engine.layers import (
    DecoderContext,
    Lazy,
    PagedCache,
    Weight,
    add_residual,
    attention,
    attention_weights,
    expert_weights,
    gated_mlp,
    gated_mlp_weights,
    mixture_of_experts,
    norm_weights,
    outputs_only,
    per_layer_embedding,
    per_layer_embedding_weights,
    rms_norm,
)
from gemma_engine.models.common import Family, GgufHeader, HfSettings, Preset, TensorNames
from gemma_engine.models.common.gemma_tokenizer import gemma_format, gemma_tokenizer
from gemma_engine.models.gemma3 import Gemma3
from gemma_engine.models.gemma4.audio import CONFORMER, PROJECTOR
from gemma_engine.models.gemma4.chat import (
    MARKUP,
    SPECIAL_TOKENS,
    TURN_MARKERS,
    Gemma4Chat,
    Gemma4Format,
    mended,
)
from gemma_engine.models.gemma4.config import (
    HF_DEFAULTS,
    NAME,
    config_from_gguf,
    config_from_hf,
    is_edge_size,
)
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
    hearings = (CONFORMER, PROJECTOR)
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
        if spec.per_layer_width:
            weights |= per_layer_embedding_weights(width, spec.per_layer_width)
            weights |= norm_weights(width, "post_embedding_norm")
        return weights

    def forward(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        key_norm = "query_norm" if ctx.spec.kv == "shared" else "key_norm"  # such a layer has no keys
        given = rms_norm(ctx, x, "attention_norm")
        attended, cache = attention(ctx, given, cache, ("query_norm", key_norm), normalises_values=True)
        ctx = outputs_only(ctx)
        x = add_residual(ctx, x, attended, norm="post_attention_norm")

        update: Lazy = gated_mlp(ctx, rms_norm(ctx, x, "ffn_norm"))
        if ctx.spec.experts:
            given = rms_norm(ctx, x, "experts_norm")
            routed_by = rms_norm(ctx, x, "router_norm")
            mixed = mixture_of_experts(ctx, given, routed_by, score_scale=ctx.config.width**-0.5)
            update = add_residual(ctx, rms_norm(ctx, update, "post_dense_norm"), mixed, "post_experts_norm")
        x = add_residual(ctx, x, update, norm="post_ffn_norm")

        if ctx.spec.per_layer_width:
            x = add_residual(ctx, x, per_layer_embedding(ctx, x), norm="post_embedding_norm")
        return ctx.ops.multiply(x, ctx.weights["output_scale"], ctx.layer), cache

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
    is_large = not is_edge_size(config)
    built_in = Gemma4Chat(Gemma4Format(writes_empty_thought=is_large))
    chat_format = FAMILY.chat_format(template) if template else built_in
    return gemma_tokenizer(vocabulary, TURN_MARKERS, chat_format, MARKUP)


FAMILY = Gemma4()
