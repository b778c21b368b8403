"""Gemma 4 keeps an image's shape, at a budget of tokens. The 12B has no tower: it projects the pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from gemma_engine.layers.vision import (
    Axis,
    TowerContext,
    TowerWeight,
    biased,
    cell_sums,
    joined,
    outside_layers,
    signed,
)
from gemma_engine.models.common import UnsupportedError
from gemma_engine.models.common.vision import Layout, Shapes, Size, Vision
from gemma_engine.models.gemma4.vision_names import BOUNDS, EMBEDDER_NAMES, TOWER_NAMES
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
        side, (across, down) = config.patch * config.cell, _cells(config, image.size, detail)
        return [image.resize((across * side, down * side), Image.Resampling.BICUBIC)]

    def weights(self, config: TowerConfig) -> dict[str, TowerWeight]:
        width = Axis.of(config.width)
        return {
            "positions": TowerWeight((Axis.of(2 * config.positions), width)),
            "projection": TowerWeight((Axis.of(config.output_width), width)),
        }

    def project(self, tower: TowerContext, cells: Array) -> Array:
        return tower.linear(tower.rms_norm(cells), "projection")


class Gemma4Tower(_Gemma4Vision):
    """Its layers are like the decoder's, with RoPE by a patch's column and row."""

    name, hf_model_type = "gemma4v", "gemma4"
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
            layers=own["num_hidden_layers"],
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
        # No key says so, but the sizes without per-layer embeddings are those that look both ways.
        text = {} if decoder.layers[0].embedding_width else {"use_bidirectional_attention": "vision"}
        return self.config_from_hf({"vision_config": own, "text_config": text}, {}, decoder)

    def weights(self, config: TowerConfig) -> dict[str, TowerWeight]:
        width, ffn, head = Axis.of(config.width), Axis.of(config.ffn_width), _head(config)
        heads = head.times(config.heads)
        outer = super().weights(config) | {"patches": TowerWeight((width, Axis.of(3 * config.patch**2)))}
        if config.standardises:
            outer |= {"mean": TowerWeight((width,), typical=0.0), "scale": TowerWeight((width,))}
        matrices = {
            **dict.fromkeys(("query", "key", "value"), (heads, width)),
            **dict.fromkeys(("gate", "up"), (ffn, width)),
            **{"attention_out": (width, heads), "down": (width, ffn)},
        }
        norms = ("attention_norm", "post_attention_norm", "ffn_norm", "post_ffn_norm")
        return (
            outside_layers(outer)
            | {name: TowerWeight(axes) for name, axes in matrices.items()}
            | dict.fromkeys(norms, TowerWeight((width,)))
            | dict.fromkeys(("query_norm", "key_norm"), TowerWeight((head,), typical=config.head_dim**-0.25))
            | {
                f"{name}_{bound}": TowerWeight((Axis.of(1, 1),), typical=1e4 if "max" in bound else -1e4)
                for name in matrices
                for bound in BOUNDS
                if config.clamps
            }
        )

    def attention(self, config: TowerConfig) -> LayerSpec:
        size, heads = _head(config).size, config.heads
        return LayerSpec(
            heads, heads, size, config.ffn_width, _filled(config), Rope(ROPE_BASE), ahead=WHOLE_PROMPT
        )

    def enter(self, tower: TowerContext, pixels: Array) -> Array:
        x = tower.add_positions(tower.linear(signed(pixels), "patches"), tower.x_positions)
        return tower.add_positions(x, tower.config.positions + tower.y_positions)

    def before_attention(self, tower: TowerContext, x: Array) -> Array:
        config, x = tower.config, tower.rms_norm(x, "attention_norm")
        return tower.ops.rotate(
            joined(*(_clamped(tower, x, name) for name in ("query", "key", "value"))),
            _rotations(tower),
            (tower.weights["query_norm"], tower.weights["key_norm"]),
            tower.layer,
            tower.rows,
            kv_heads=config.heads,
            normalises_values=True,
            eps=config.norm_eps * _filled(config),
        )

    def after_attention(self, tower: TowerContext, x: Array, attended: Array) -> Array:
        attended = _clamped(tower, attended * _filled(tower.config) ** 0.5, "attention_out")
        x = tower.add(x, attended, norm="post_attention_norm")
        given = tower.rms_norm(x, "ffn_norm")
        gates, ups = _clamped(tower, given, "gate"), _clamped(tower, given, "up")
        gated = tower.ops.gate(gates, ups, tower.rows, activation="gelu")
        return tower.add(x, _clamped(tower, gated, "down"), norm="post_ffn_norm")

    def pool(self, tower: TowerContext, x: Array) -> Array:
        return cell_sums(x, tower.config.cell) * (tower.config.width**0.5 / tower.config.cell**2)

    def project(self, tower: TowerContext, cells: Array) -> Array:
        if tower.config.standardises:
            cells = tower.ops.add_bias(cells, -tower.weights["mean"], 0, tower.rows) * tower.weights["scale"]
        return super().project(tower, cells)


class Gemma4Embedder(_Gemma4Vision):
    """A whole cell is one patch."""

    name, hf_model_type = "gemma4uv", "gemma4_unified"
    tensor_names = EMBEDDER_NAMES

    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        own = _HF_DEFAULTS | settings["vision_config"]
        return TowerConfig(
            kind=self.name,
            layers=0,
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

    def weights(self, config: TowerConfig) -> dict[str, TowerWeight]:
        width, pixels = Axis.of(config.width), Axis.of(3 * config.patch**2)
        if pixels.size != len(pixels.places):  # which would enter the norm
            raise UnsupportedError(f"patches of {config.patch} pixels")
        norms = biased("pixel_norm", pixels) | biased("patch_norm", width) | biased("final_norm", width)
        return outside_layers(super().weights(config) | biased("patches", width, pixels) | norms)

    def enter(self, tower: TowerContext, pixels: Array) -> Array:
        x = tower.linear(tower.layer_norm(pixels * (1 / 255), "pixel_norm", _LAYER_NORM_EPS), "patches")
        x = tower.add_positions(tower.layer_norm(x, "patch_norm", _LAYER_NORM_EPS), tower.x_positions)
        return tower.add_positions(x, tower.config.positions + tower.y_positions)

    def pool(self, tower: TowerContext, x: Array) -> Array:
        return tower.layer_norm(x, "final_norm", _LAYER_NORM_EPS)


def _cells(config: TowerConfig, size: Size, detail: Detail) -> Size:
    """Across and down."""
    budget, side = BUDGETS[detail], config.patch * config.cell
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
    size, quarter = Axis.of(config.head_dim).size, config.head_dim // 4
    starts = 0, size // 2, quarter, size // 2 + quarter
    return Axis(size, [start + index for start in starts for index in range(quarter)])


def _filled(config: TowerConfig) -> float:
    """The share of a head that is not padding. Its norm comes out too large by the root of this."""
    return config.head_dim / _head(config).size


def _rotations(tower: TowerContext) -> Array:
    half, quarter = _head(tower.config).size // 2, tower.config.head_dim // 4
    frequencies = (ROPE_BASE ** -(np.arange(half) % quarter / quarter)).astype(np.float32)
    arrays = tower.x_positions.__array_namespace__()
    by_x, by_y = (
        tower.ops.rotations(each, arrays.asarray(frequencies), tower.rows)
        for each in (tower.x_positions, tower.y_positions)
    )
    return arrays.where(np.arange(2 * half) % half < quarter, by_x, by_y)


def _clamped(tower: TowerContext, x: Array, name: str) -> Array:
    if not tower.config.clamps:
        return tower.linear(x, name)
    bounds = [tower.weights[f"{name}_{bound}"][tower.layer] for bound in BOUNDS]
    return tower.linear(x.clip(*bounds[:2]), name).clip(*bounds[2:])


TOWER, EMBEDDER = Gemma4Tower(), Gemma4Embedder()
