"""The SigLIP encoder, which Gemma 3 and SmolVLM share: square views, LayerNorm, biases and a plain MLP."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gemma_engine.kernels.layout import PANEL_ROWS
from gemma_engine.layers import (
    Axis,
    TowerContext,
    Weight,
    add_residual,
    biased_linear,
    biased_weights,
    joined,
    layer_norm,
    padded_weights,
)
from gemma_engine.layers.vision import add_positions, signed
from gemma_engine.models.common.config import UnsupportedError
from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.common.vision import Vision
from gemma_engine.ops import Lazy
from gemma_engine.types import WHOLE_PROMPT, LayerSpec, ModelConfig, Rope, TowerConfig

if TYPE_CHECKING:
    from jax import Array

_ORBAX_ATTENTION = "MultiHeadDotProductAttention_0"


def _with_bias(
    role: str, hf: str, gguf: str, orbax: str, leaf: str, axes: str = ""
) -> dict[str, TensorNames]:
    def in_gguf(ending: str) -> str:
        return "|".join(f"v.{each}.{ending}" for each in gguf.split("|"))

    return {
        role: TensorNames(f"{hf}.weight{axes}", in_gguf(f"weight{axes}"), f"{orbax}/{leaf}"),
        f"{role}_bias": TensorNames(f"{hf}.bias", in_gguf("bias"), f"{orbax}/bias"),
    }


def _in_layer(role: str, hf: str, gguf: str, orbax: str, leaf: str) -> dict[str, TensorNames]:
    gguf = "|".join(f"blk.{{}}.{each}" for each in gguf.split("|"))
    return _with_bias(role, f"encoder.layers.{{}}.{hf}", gguf, f"Transformer/encoderblock_{{}}/{orbax}", leaf)


# Of two GGUF names, the last is Ollama's. Early mmproj files swap "ffn_up" and "ffn_down".
TENSOR_NAMES = {
    **_with_bias(
        "patches",
        "embeddings.patch_embedding",
        "patch_embd|patch_embedding",
        "embedding",
        "kernel:hwco>ohwc",
        ":chw",
    ),
    "positions": TensorNames(
        "embeddings.position_embedding.weight",
        "v.position_embd.weight|v.position_embedding.weight",
        "pos_embedding",
    ),
    **_in_layer("attention_norm", "layer_norm1", "ln1|layer_norm1", "LayerNorm_0", "scale"),
    **_in_layer("query", "self_attn.q_proj", "attn_q", f"{_ORBAX_ATTENTION}/query", "kernel:dnh>nhd"),
    **_in_layer("key", "self_attn.k_proj", "attn_k", f"{_ORBAX_ATTENTION}/key", "kernel:dnh>nhd"),
    **_in_layer("value", "self_attn.v_proj", "attn_v", f"{_ORBAX_ATTENTION}/value", "kernel:dnh>nhd"),
    **_in_layer(
        "attention_out",
        "self_attn.out_proj",
        "attn_out|attn_output",
        f"{_ORBAX_ATTENTION}/out",
        "kernel:nhd>dnh",
    ),
    **_in_layer("ffn_norm", "layer_norm2", "ln2|layer_norm2", "LayerNorm_1", "scale"),
    **_in_layer("up", "mlp.fc1", "ffn_up|ffn_down|mlp.fc1", "MlpBlock_0/Dense_0", "kernel:df>fd"),
    **_in_layer("down", "mlp.fc2", "ffn_down|ffn_up|mlp.fc2", "MlpBlock_0/Dense_1", "kernel:fd>df"),
    **_with_bias(
        "final_norm", "post_layernorm", "post_ln|post_layernorm", "Transformer/encoder_norm", "scale"
    ),
}
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


def settings_from_gguf(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In the words of a config.json."""
    return {key: settings[stored] for key, stored in _GGUF_KEYS.items() if stored in settings}


class Siglip(Vision):
    def _config(
        self, settings: Mapping[str, Any], cell: int, decoder: ModelConfig, **own: Any
    ) -> TowerConfig:
        if settings.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise UnsupportedError(f"the activation {settings['hidden_act']!r} in its tower")
        width = settings["hidden_size"]
        heads = settings["num_attention_heads"]
        positions = settings["image_size"] // settings["patch_size"]
        if settings["image_size"] % (settings["patch_size"] * cell):
            raise UnsupportedError("images that are not whole patches")
        return TowerConfig(
            kind=self.name,
            num_layers=settings["num_hidden_layers"],
            width=width,
            heads=heads,
            head_dim=width // heads,
            ffn_width=settings["intermediate_size"],
            patch=settings["patch_size"],
            cell=cell,
            positions=positions,
            output_width=decoder.width,
            most_tokens=(positions // cell) ** 2,
            norm_eps=settings.get("layer_norm_eps", 1e-6),
            **own,
        )

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        return (
            biased_weights((width, Axis.of(3 * config.patch**2)), "patches")
            | padded_weights((Axis.of(config.positions**2), width), "positions")
            | biased_weights((width,), "final_norm")
        )

    def layer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        heads = Axis.of(config.head_dim, PANEL_ROWS).times(config.heads)
        ffn = Axis.of(config.ffn_width)
        return (
            biased_weights((width,), "attention_norm", "ffn_norm")
            | biased_weights((heads, width), "query", "key", "value")
            | biased_weights((width, heads), "attention_out")
            | biased_weights((ffn, width), "up")
            | biased_weights((width, ffn), "down")
        )

    def layer_spec(self, config: TowerConfig) -> LayerSpec:
        size = Axis.of(config.head_dim, PANEL_ROWS).size
        return LayerSpec(
            config.heads,
            config.heads,
            size,
            config.ffn_width,
            config.head_dim**-0.5,
            Rope(1),
            ahead=WHOLE_PROMPT,
        )

    def enter(self, ctx: TowerContext, pixels: Array) -> Lazy:
        places = ctx.y_positions * ctx.config.positions + ctx.x_positions
        return add_positions(ctx, biased_linear(ctx, signed(pixels), "patches"), places)

    def before_attention(self, ctx: TowerContext, x: Array) -> Lazy:
        given = layer_norm(ctx, x, "attention_norm")
        return joined(ctx, (biased_linear(ctx, given, name) for name in ("query", "key", "value")))

    def after_attention(self, ctx: TowerContext, x: Array, attended: Array) -> Lazy:
        stream = add_residual(ctx, x, biased_linear(ctx, attended, "attention_out"))
        hidden = ctx.ops.activate(biased_linear(ctx, layer_norm(ctx, stream, "ffn_norm"), "up"), "gelu")
        return add_residual(ctx, stream, biased_linear(ctx, hidden, "down"))
