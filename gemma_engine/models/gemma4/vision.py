"""Gemma 4 keeps an image's shape, at a budget of tokens. The 12B has no tower: it projects the pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from gemma_engine.layers import (
    Axis,
    TowerContext,
    Weight,
    add_residual,
    biased_linear,
    biased_weights,
    joined,
    layer_norm,
    linear,
    padded_weights,
    rms_norm,
)
from gemma_engine.layers.vision import add_positions, cell_sums, signed
from gemma_engine.models.common import UnsupportedError
from gemma_engine.models.common.tower_files import Shapes
from gemma_engine.models.common.vision import Layout, Size, Vision
from gemma_engine.models.gemma4.clamping import bound_weights, clamped_linear
from gemma_engine.models.gemma4.config import is_edge_size
from gemma_engine.models.gemma4.vision_names import EMBEDDER_NAMES, TOWER_NAMES
from gemma_engine.ops import Lazy, Turning
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import WHOLE_PROMPT, Detail, LayerSpec, ModelConfig, Rope, TowerConfig

if TYPE_CHECKING:
    from jax import Array

BUDGETS: dict[Detail, int] = {"low": 70, "auto": 280, "high": 560, "original": 1120}
ROPE_BASE = 100.0
_LAYER_NORM_EPS = 1e-5
_HF_DEFAULTS = {
    "num_hidden_layers": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10_240,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "rms_norm_eps": 1e-6,
}


class _Gemma4Vision(Vision):
    marker = placeholder = "<|image|>"

    def layout(self, config: TowerConfig, size: Size, detail: Detail) -> Layout:
        return Layout.of(f"<|image>{SOFT_TOKENS}<image|>", math.prod(_cells(config, size, detail)))

    def views(self, config: TowerConfig, image: Image.Image, detail: Detail) -> list[Image.Image]:
        side = config.patch * config.cell
        across, down = _cells(config, image.size, detail)
        return [image.resize((across * side, down * side), Image.Resampling.BICUBIC)]

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        positions = padded_weights((Axis.of(2 * config.positions), width), "positions")
        return positions | padded_weights((Axis.of(config.output_width), width), "projection")

    def project(self, ctx: TowerContext, cells: Lazy) -> Lazy:
        return linear(ctx, rms_norm(ctx, cells), "projection")


class Gemma4Tower(_Gemma4Vision):
    """Its layers are like the decoder's, with RoPE by a patch's column and row."""

    name = "gemma4v"
    hf_model_type = "gemma4"
    tensor_names = TOWER_NAMES

    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        own = _HF_DEFAULTS | settings["vision_config"]
        if own["num_key_value_heads"] != own["num_attention_heads"]:
            raise UnsupportedError("shared keys in its tower")
        if (own.get("rope_parameters") or {}).get("rope_theta", ROPE_BASE) != ROPE_BASE:
            raise UnsupportedError("another RoPE base in its tower")
        return TowerConfig(
            kind=self.name,
            num_layers=own["num_hidden_layers"],
            width=own["hidden_size"],
            heads=own["num_attention_heads"],
            head_dim=own["head_dim"],
            ffn_width=own["intermediate_size"],
            patch=own["patch_size"],
            cell=own["pooling_kernel_size"],
            positions=own["position_embedding_size"],
            output_width=decoder.width,
            most_tokens=max(BUDGETS.values()),
            norm_eps=own["rms_norm_eps"],
            two_way=_two_way(settings["text_config"].get("use_bidirectional_attention")),
            clamps=own.get("use_clipped_linears", False),
            standardises=own.get("standardize", False),
        )

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> TowerConfig:
        own = {
            "num_hidden_layers": settings["block_count"],
            "hidden_size": settings["embedding_length"],
            "intermediate_size": settings["feed_forward_length"],
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), settings["attention.head_count"]),
            "head_dim": shapes["v.blk.0.attn_q_norm.weight"][0],
            "patch_size": settings["patch_size"],
            "position_embedding_size": shapes["v.position_embd.weight"][1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in shapes,
            "standardize": "v.std_bias" in shapes,
        }
        text = {} if is_edge_size(decoder) else {"use_bidirectional_attention": "vision"}
        return self.config_from_hf({"vision_config": own, "text_config": text}, {}, decoder)

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        weights = super().outer_weights(config)
        weights |= padded_weights((width, Axis.of(3 * config.patch**2)), "patches")
        if config.standardises:
            weights |= padded_weights((width,), "mean", typical=0.0)
            weights |= padded_weights((width,), "scale")
        return weights

    def layer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        heads = _head(config).times(config.heads)
        ffn = Axis.of(config.ffn_width)
        matrices = (
            padded_weights((heads, width), "query", "key", "value")
            | padded_weights((width, heads), "attention_out")
            | padded_weights((ffn, width), "gate", "up")
            | padded_weights((width, ffn), "down")
        )
        weights = (
            matrices
            | padded_weights((width,), "attention_norm", "post_attention_norm", "ffn_norm", "post_ffn_norm")
            | padded_weights((_head(config),), "query_norm", "key_norm", typical=config.head_dim**-0.25)
        )
        return weights | bound_weights(matrices) if config.clamps else weights

    def layer_spec(self, config: TowerConfig) -> LayerSpec:
        size = _head(config).size
        heads = config.heads
        return LayerSpec(
            heads, heads, size, config.ffn_width, _filled(config), Rope(ROPE_BASE), ahead=WHOLE_PROMPT
        )

    def enter(self, ctx: TowerContext, pixels: Array) -> Lazy:
        x = add_positions(ctx, linear(ctx, signed(pixels), "patches"), ctx.x_positions)
        return add_positions(ctx, x, ctx.config.positions + ctx.y_positions)

    def before_attention(self, ctx: TowerContext, x: Array) -> Lazy:
        config = ctx.config
        given = rms_norm(ctx, x, "attention_norm")
        qkv = ctx.ops.evaluate(
            joined(ctx, (clamped_linear(ctx, given, name) for name in ("query", "key", "value"))), ctx.rows
        )
        gains = ctx.weights["query_norm"], ctx.weights["key_norm"]
        turning = Turning(
            _rotations(ctx), gains, normalises_values=True, eps=config.norm_eps * _filled(config)
        )
        return ctx.ops.rotate(
            qkv, turning, ctx.layer, ctx.rows, kv_heads=config.heads, head_dim=_head(config).size
        )

    def after_attention(self, ctx: TowerContext, x: Array, attended: Array) -> Lazy:
        update = clamped_linear(ctx, ctx.ops.scale(attended, _filled(ctx.config) ** 0.5), "attention_out")
        stream = add_residual(ctx, x, update, norm="post_attention_norm")
        given = rms_norm(ctx, stream, "ffn_norm")
        gates = clamped_linear(ctx, given, "gate")
        ups = clamped_linear(ctx, given, "up")
        gated = ctx.ops.gate(gates, ups, activation="gelu")
        return add_residual(ctx, stream, clamped_linear(ctx, gated, "down"), norm="post_ffn_norm")

    def pool(self, ctx: TowerContext, x: Array) -> Lazy:
        return cell_sums(x, ctx.config.cell) * (ctx.config.width**0.5 / ctx.config.cell**2)

    def project(self, ctx: TowerContext, cells: Lazy) -> Lazy:
        if ctx.config.standardises:
            cells = ctx.ops.multiply(
                ctx.ops.add_bias(cells, -ctx.weights["mean"], 0), ctx.weights["scale"], 0
            )
        return super().project(ctx, cells)


class Gemma4Embedder(_Gemma4Vision):
    """A whole cell is one patch."""

    name = "gemma4uv"
    hf_model_type = "gemma4_unified"
    tensor_names = EMBEDDER_NAMES

    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        own = _HF_DEFAULTS | settings["vision_config"]
        return TowerConfig(
            kind=self.name,
            num_layers=0,
            width=own["mm_embed_dim"],
            heads=0,
            head_dim=0,
            ffn_width=0,
            patch=own["patch_size"] * own["pooling_kernel_size"],
            cell=1,
            positions=own["mm_posemb_size"],
            output_width=decoder.width,
            most_tokens=max(BUDGETS.values()),
            norm_eps=own["rms_norm_eps"],
            two_way=_two_way(settings["text_config"].get("use_bidirectional_attention", "vision")),
        )

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> TowerConfig:
        _, positions, width = shapes["v.position_embd.weight"]
        own = {"mm_embed_dim": width, "mm_posemb_size": positions, "patch_size": settings["patch_size"]}
        return self.config_from_hf({"vision_config": own, "text_config": {}}, {}, decoder)

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        pixels = Axis.of(3 * config.patch**2)
        if pixels.size != len(pixels.places):  # which would enter the norm
            raise UnsupportedError(f"patches of {config.patch} pixels")
        return (
            super().outer_weights(config)
            | biased_weights((pixels,), "pixel_norm")
            | biased_weights((width, pixels), "patches")
            | biased_weights((width,), "patch_norm", "final_norm")
        )

    def enter(self, ctx: TowerContext, pixels: Array) -> Lazy:
        x = biased_linear(ctx, layer_norm(ctx, pixels * (1 / 255), "pixel_norm", _LAYER_NORM_EPS), "patches")
        x = add_positions(ctx, layer_norm(ctx, x, "patch_norm", _LAYER_NORM_EPS), ctx.x_positions)
        return add_positions(ctx, x, ctx.config.positions + ctx.y_positions)

    def pool(self, ctx: TowerContext, x: Array) -> Lazy:
        return layer_norm(ctx, x, "final_norm", _LAYER_NORM_EPS)


def _cells(config: TowerConfig, size: Size, detail: Detail) -> Size:
    """Across and down."""
    budget = BUDGETS[detail]
    side = config.patch * config.cell
    scale = math.sqrt(budget * side**2 / math.prod(size))
    across, down = (math.floor(scale * each / side) for each in size)
    if across and down:
        return across, down
    along = min(max(size) // min(size), budget)  # a strip that is thinner than a cell
    return (along, 1) if across else (1, along)


def _two_way(setting: str | None) -> Literal["none", "local"]:
    return "local" if setting == "vision" else "none"


def _head(config: TowerConfig) -> Axis:
    """Stored as x's two halves and then y's. The kernel pairs each value with one half a head later."""
    size = Axis.of(config.head_dim).size
    quarter = config.head_dim // 4
    starts = 0, size // 2, quarter, size // 2 + quarter
    return Axis(size, [start + index for start in starts for index in range(quarter)])


def _filled(config: TowerConfig) -> float:
    """The share of a head that is not padding. Its norm comes out too large by the root of this."""
    return config.head_dim / _head(config).size


def _rotations(ctx: TowerContext) -> Array:
    half = _head(ctx.config).size // 2
    quarter = ctx.config.head_dim // 4
    frequencies = (ROPE_BASE ** -(np.arange(half) % quarter / quarter)).astype(np.float32)
    arrays = ctx.x_positions.__array_namespace__()
    by_x, by_y = (
        ctx.ops.rotations(each, arrays.asarray(frequencies), ctx.rows)
        for each in (ctx.x_positions, ctx.y_positions)
    )
    return arrays.where(np.arange(2 * half) % half < quarter, by_x, by_y)


TOWER = Gemma4Tower()
EMBEDDER = Gemma4Embedder()
