"""All that sets one way of seeing apart: its tower, its files, and how an image becomes part of a prompt."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

from gemma_engine.layers.vision import TowerLayers
from gemma_engine.models.common.tower_files import Shapes, TowerFiles
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import Detail, ModelConfig, TowerConfig

Size = tuple[int, int]  # width and height


class Layout(NamedTuple):
    """What stands in a prompt for one image."""

    text: str  # with `SOFT_TOKENS` once for each view
    tokens: list[int]  # of each view

    @classmethod
    def of(cls, text: str, tokens_each: int) -> "Layout":
        return cls(text, [tokens_each] * text.count(SOFT_TOKENS))


class Vision(TowerLayers, TowerFiles):
    marker: str  # what a chat template writes for an image
    placeholder: str  # the token that stands for a soft one, if the vocabulary has it

    @abstractmethod
    def config_from_hf(
        self, settings: Mapping[str, Any], processor: Mapping[str, Any], decoder: ModelConfig
    ) -> TowerConfig:
        """From a whole config.json, and the settings of its image processor."""

    @abstractmethod
    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> TowerConfig:
        """`settings` are the keys after "clip.vision."."""

    @abstractmethod
    def layout(self, config: TowerConfig, size: Size, detail: Detail) -> Layout: ...

    @abstractmethod
    def views(self, config: TowerConfig, image: Image.Image, detail: Detail) -> list[Image.Image]:
        """What the tower is shown of an upright RGB image, in the order of its `layout`."""
