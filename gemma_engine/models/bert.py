"""BERT and XLM-RoBERTa, the encoders of most embedding models and of cross-encoders. They write no text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemma_engine.layers import (
    DecoderContext,
    Lazy,
    PagedCache,
    Weight,
    add_residual,
    attention,
    attention_bias_weights,
    attention_weights,
    biased_linear,
    layer_norm,
    norm_weights,
    outputs_only,
)
from gemma_engine.models.common import Family, GgufHeader, HfSettings, TensorNames, UnsupportedError
from gemma_engine.models.common.config import equal_layers
from gemma_engine.types import WHOLE_PROMPT, Activation, Encoder, LayerSpec, ModelConfig, Rope

_NO_ROPE = Rope(1.0, (math.inf,))
_ACTIVATIONS: dict[str, Activation] = {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "type_vocab_size": "tokenizer.ggml.token_type_count",
}


def _biased(role: str, hf: str, gguf: str) -> dict[str, TensorNames]:
    """The oldest files call a norm's two tensors gamma and beta."""
    return {
        role: TensorNames(f"{hf}.weight|{hf}.gamma", f"{gguf}.weight"),
        f"{role}_bias": TensorNames(f"{hf}.bias|{hf}.beta", f"{gguf}.bias"),
    }


def _in_layer(role: str, hf: str, gguf: str) -> dict[str, TensorNames]:
    return _biased(role, f"encoder.layer.{{}}.{hf}", f"blk.{{}}.{gguf}")


class Bert(Family):
    name = "bert"
    title = "BERT"
    hf_model_types = ("bert", "xlm-roberta")
    hf_defaults: Mapping[str, Any] = {
        "vocab_size": 30_522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "tie_word_embeddings": True,
    }
    tensor_names: Mapping[str, TensorNames] = {
        "embedding": TensorNames("embeddings.word_embeddings.weight", "token_embd.weight"),
        "head": TensorNames("lm_head.weight", "output.weight"),
        "positions": TensorNames("embeddings.position_embeddings.weight", "position_embd.weight"),
        "token_types": TensorNames("embeddings.token_type_embeddings.weight", "token_types.weight"),
        **_biased("embedding_norm", "embeddings.LayerNorm", "token_embd_norm"),
        **_in_layer("query", "attention.self.query", "attn_q"),
        **_in_layer("key", "attention.self.key", "attn_k"),
        **_in_layer("value", "attention.self.value", "attn_v"),
        **_in_layer("attention_out", "attention.output.dense", "attn_output"),
        **_in_layer("post_attention_norm", "attention.output.LayerNorm", "attn_output_norm"),
        **_in_layer("up", "intermediate.dense", "ffn_up"),
        **_in_layer("down", "output.dense", "ffn_down"),
        **_in_layer("post_ffn_norm", "output.LayerNorm", "layer_output_norm"),
    }
    ranking_head = (
        TensorNames("classifier.dense|pooler.dense", "cls"),
        TensorNames("classifier.out_proj|classifier", "cls.output"),
    )
    other_heads = ("pooler.", "cls.", "lm_head.")
    tokenizer_bytes_per_token = 1000  # XLM-RoBERTa has 250,000 tokens

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        norms = norm_weights(width, "post_attention_norm", "post_ffn_norm")
        shapes = {
            "up": (spec.ffn_width, width),
            "up_bias": (spec.ffn_width,),
            "down": (width, spec.ffn_width),
            **{f"{name}_bias": (width,) for name in ("attention_out", "down", *norms)},
        }
        own = {name: Weight({name: shape}) for name, shape in shapes.items()}
        return attention_weights(width, spec) | attention_bias_weights(width, spec) | own | norms

    def forward(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        attended, cache = attention(ctx, x, cache)
        ctx = outputs_only(ctx)
        update = ctx.ops.add_bias(attended, ctx.weights["attention_out_bias"], ctx.layer)
        x = layer_norm(ctx, add_residual(ctx, x, update), "post_attention_norm")

        hidden = ctx.ops.activate(biased_linear(ctx, x, "up"), ctx.config.activation)
        update = biased_linear(ctx, hidden, "down")
        return layer_norm(ctx, add_residual(ctx, x, update), "post_ffn_norm"), cache

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        if settings["position_embedding_type"] != "absolute":
            raise UnsupportedError(f"{settings['position_embedding_type']} positions")
        if settings.get("is_decoder"):
            raise UnsupportedError("BERT as a decoder")
        if settings["hidden_act"] not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {settings['hidden_act']!r}")
        heads = settings["num_attention_heads"]
        head_dim = settings["hidden_size"] // heads
        ffn_width = settings["intermediate_size"]
        spec = LayerSpec(heads, heads, head_dim, ffn_width, head_dim**-0.5, _NO_ROPE, ahead=WHOLE_PROMPT)
        # RoBERTa keeps the positions up to its padding token's id for padding.
        first = settings.get("pad_token_id", 1) + 1 if settings["model_type"] == "xlm-roberta" else 0
        encoder = Encoder(settings["max_position_embeddings"], settings["type_vocab_size"], first)
        return ModelConfig(
            family=self.name,
            vocab_size=settings["vocab_size"],
            width=settings["hidden_size"],
            context=encoder.positions - first,
            layers=equal_layers(spec, settings["num_hidden_layers"]),
            norm_eps=float(settings["layer_norm_eps"]),
            activation=_ACTIVATIONS[settings["hidden_act"]],
            encoder=encoder,
        )

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        """The converter has cut off the positions that RoBERTa skips."""
        given = {key: header.settings[stored] for key, stored in _GGUF_KEYS.items()}
        config = self.config_from_hf(HfSettings({**self.hf_defaults, **given, "model_type": self.name}))
        return replace(config, vocab_size=header.embedding_rows)


FAMILY = Bert()
