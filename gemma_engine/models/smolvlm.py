"""SmolVLM: SigLIP before a Llama. It sees an image in tiles, and then once more whole."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from PIL import Image

from gemma_engine.layers.vision import Axis, TowerContext, TowerWeight, outside_layers
from gemma_engine.models.common import HfSettings, UnsupportedError, siglip
from gemma_engine.models.common.vision import Layout, Shapes, Size, TowerNames
from gemma_engine.models.llama import Llama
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
    tensor_names: Mapping[str, TowerNames] = siglip.TENSOR_NAMES | {
        "projection": TowerNames("modality_projection.proj.weight", "mm.model.fc.weight")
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
        own, cell = siglip.settings_from_gguf(settings), settings["projector.scale_factor"]
        longest = settings.get("preproc_image_size", _TILES_ALONG * own["image_size"])
        return self._config(own, cell, decoder, longest_side=longest)

    def weights(self, config: TowerConfig) -> dict[str, TowerWeight]:
        axes = Axis.of(config.output_width), Axis.of(config.width * config.cell**2)
        return super().weights(config) | outside_layers({"projection": TowerWeight(axes)})

    def pool(self, tower: TowerContext, x: Array) -> Array:
        return tower.layer_norm(x, "final_norm").reshape(len(x) // tower.config.cell**2, -1)

    def project(self, tower: TowerContext, cells: Array) -> Array:
        return tower.linear(cells, "projection")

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
        side, (across, down) = config.positions * config.patch, _tiles(config, image.size, detail)
        for size in (_scaled(image.size, config.longest_side), (across * side, down * side)):
            image = image.resize(size, Image.Resampling.LANCZOS)
        corners = product(range(0, image.height, side), range(0, image.width, side))
        tiles = [image.crop((x, y, x + side, y + side)) for y, x in corners if across * down > 1]
        return [*tiles, image.resize((side, side), Image.Resampling.LANCZOS)]


def _scaled(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    other = int(longest / ratio if ratio >= 1 else longest * ratio)
    other = max(1, other + other % 2)
    return (longest, other) if ratio >= 1 else (other, longest)


def _tiles(config: TowerConfig, size: Size, detail: Detail) -> Size:
    across, down = (
        math.ceil(each / (config.positions * config.patch)) for each in _scaled(size, config.longest_side)
    )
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
