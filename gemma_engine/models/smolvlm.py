"""SmolVLM: SigLIP before a Llama. It sees an image in tiles, and then once more whole."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from PIL import Image

from gemma_engine.layers import (
    Axis,
    TowerContext,
    Weight,
    layer_norm,
    linear,
    padded_weights,
)
from gemma_engine.models.common import HfSettings, UnsupportedError, siglip
from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.common.tower_files import Shapes
from gemma_engine.models.common.vision import Layout, Size
from gemma_engine.models.llama import Llama
from gemma_engine.ops import Lazy
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import Detail, ModelConfig, TowerConfig

if TYPE_CHECKING:
    from jax import Array

_HF_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_EDGE = "<fake_token_around_image>"
_TILES_ALONG = 4  # the longer side, where the files do not say


class SmolVlmVision(siglip.Siglip):
    name = hf_model_type = "idefics3"
    marker = placeholder = "<image>"
    tensor_names: Mapping[str, TensorNames] = siglip.TENSOR_NAMES | {
        "projection": TensorNames("modality_projection.proj.weight", "mm.model.fc.weight")
    }

    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        own = _HF_DEFAULTS | settings["vision_config"]
        longest = processor.get("size", {}).get("longest_edge", _TILES_ALONG * own["image_size"])
        longest = longest if processor.get("do_image_splitting", True) else own["image_size"]
        return self._config(own, settings.get("scale_factor", 2), decoder, longest_side=longest)

    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> TowerConfig:
        own = siglip.settings_from_gguf(settings)
        cell = settings["projector.scale_factor"]
        longest = settings.get("preproc_image_size", _TILES_ALONG * own["image_size"])
        return self._config(own, cell, decoder, longest_side=longest)

    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        axes = Axis.of(config.output_width), Axis.of(config.width * config.cell**2)
        return super().outer_weights(config) | padded_weights(axes, "projection")

    def pool(self, ctx: TowerContext, x: Array) -> Lazy:
        normalised = ctx.ops.evaluate(layer_norm(ctx, x, "final_norm"), ctx.rows)
        return normalised.reshape(len(x) // ctx.config.cell**2, -1)

    def project(self, ctx: TowerContext, cells: Lazy) -> Lazy:
        return linear(ctx, cells, "projection")

    def layout(self, config: TowerConfig, size: Size, detail: Detail) -> Layout:
        across, down = _tiles(config, size, detail)
        rows = (
            "".join(f"{_EDGE}<row_{y + 1}_col_{x + 1}>{SOFT_TOKENS}" for x in range(across)) + "\n"
            for y in range(down)
        )
        tiles = "".join(rows) + "\n" if across * down > 1 else ""
        return Layout.of(f"{tiles}{_EDGE}<global-img>{SOFT_TOKENS}{_EDGE}", config.most_tokens)

    def views(self, config: TowerConfig, image: Image.Image, detail: Detail) -> list[Image.Image]:
        """Each resizing in turn, as it was trained."""
        side = config.positions * config.patch
        across, down = _tiles(config, image.size, detail)
        for size in (_scaled(config, image.size), (across * side, down * side)):
            image = image.resize(size, Image.Resampling.LANCZOS)
        corners = product(range(0, image.height, side), range(0, image.width, side))
        tiles = [image.crop((x, y, x + side, y + side)) for y, x in corners if across * down > 1]
        return [*tiles, image.resize((side, side), Image.Resampling.LANCZOS)]


def _scaled(config: TowerConfig, size: Size) -> Size:
    longest = config.longest_side
    assert longest
    ratio = size[0] / size[1]
    other = int(longest / ratio if ratio >= 1 else longest * ratio)
    other = max(1, other + other % 2)
    return (longest, other) if ratio >= 1 else (other, longest)


def _tiles(config: TowerConfig, size: Size, detail: Detail) -> Size:
    across, down = (math.ceil(each / (config.positions * config.patch)) for each in _scaled(config, size))
    return (1, 1) if detail == "low" else (across, down)


class SmolVlm(Llama):
    name = "smolvlm"
    title = "SmolVLM"
    hf_model_types = ("idefics3",)
    visions = (SmolVlmVision(),)

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        if settings["model_type"] not in ("llama", *self.hf_model_types):
            raise UnsupportedError(f"the architecture {settings['model_type']!r}")
        return replace(super().config_from_hf(settings), family=Llama.name)


FAMILY = SmolVlm()
