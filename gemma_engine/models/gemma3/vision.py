"""Gemma 3 stretches an image to a square for SigLIP. At high detail it adds crops of a long one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from PIL import Image

from gemma_engine.layers import (
    Axis,
    TowerContext,
    Weight,
    layer_norm,
    linear,
    padded_weights,
    rms_norm,
)
from gemma_engine.layers.vision import cell_sums
from gemma_engine.models.common import siglip
from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.common.tower_files import Shapes
from gemma_engine.models.common.vision import Layout, Size
from gemma_engine.ops import Lazy
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import Detail, ModelConfig, TowerConfig

if TYPE_CHECKING:
    from jax import Array

PUBLISHED = {  # every size has this one
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
    }
}
_HF_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_VIEW = f"\n\n<start_of_image>{SOFT_TOKENS}<end_of_image>\n\n"
_SMALLEST_CROP = 256
_MOST_CROPS = 4
_CROPPED_RATIO = 1.2


class Gemma3Vision(siglip.Siglip):
    name = "gemma3"
    hf_model_type = "gemma3"
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    gain_offset = 1.0
    tensor_names: Mapping[str, TensorNames] = siglip.TENSOR_NAMES | {
        "projection_norm": TensorNames(
            "mm_soft_emb_norm.weight",
            "mm.soft_emb_norm.weight|mm.mm_soft_emb_norm.weight",
            "embedder/mm_soft_embedding_norm/scale",
        ),
        "projection": TensorNames(
            "mm_input_projection_weight:io>oi",
            "mm.input_projection.weight:io>oi|mm.mm_input_projection.weight:io>oi",
            "embedder/mm_input_projection:io>oi",
        ),
    }

    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        own = _HF_DEFAULTS | settings["vision_config"]
        cell = own["image_size"] // own["patch_size"] // math.isqrt(settings.get("mm_tokens_per_image", 256))
        return self._config(own, cell, decoder, two_way="all")

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> TowerConfig:
        cell = settings.get("projector.scale_factor", 4)
        return self._config(siglip.settings_from_gguf(settings), cell, decoder, two_way="all")

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        width = Axis.of(config.width)
        return (
            super().outer_weights(config)
            | padded_weights((Axis.of(config.output_width), width), "projection")
            | padded_weights((width,), "projection_norm", is_gain=True)
        )

    def pool(self, ctx: TowerContext, x: Array) -> Lazy:
        normalised = ctx.ops.evaluate(layer_norm(ctx, x, "final_norm"), ctx.rows)
        return cell_sums(normalised, ctx.config.cell) * ctx.config.cell**-2

    def project(self, ctx: TowerContext, cells: Lazy) -> Lazy:
        return linear(ctx, rms_norm(ctx, cells, "projection_norm"), "projection")

    def layout(self, config: TowerConfig, size: Size, detail: Detail) -> Layout:
        crops = " ".join(_VIEW for _ in _crops(size, detail))
        helped = f"Here is the original image {_VIEW} and here are some crops to help you see better {crops}"
        return Layout.of(helped if crops else _VIEW, config.most_tokens)

    def views(self, config: TowerConfig, image: Image.Image, detail: Detail) -> list[Image.Image]:
        side = config.positions * config.patch
        crops = map(image.crop, _crops(image.size, detail))
        return [each.resize((side, side), Image.Resampling.BILINEAR) for each in (image, *crops)]


def _crops(size: Size, detail: Detail) -> list[tuple[int, int, int, int]]:
    """What its makers call pan and scan."""
    short, long = sorted(size)
    count = max(2, min(long // _SMALLEST_CROP, math.floor(long / short + 0.5), _MOST_CROPS))
    step = math.ceil(long / count)
    if detail in ("auto", "low") or long / short < _CROPPED_RATIO or min(step, short) < _SMALLEST_CROP:
        return []
    ranges = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(start, 0, end, short) if size[0] == long else (0, start, short, end) for start, end in ranges]


VISION = Gemma3Vision()
