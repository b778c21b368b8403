"""All that sets one way of hearing apart: its tower, its files, and how a clip becomes part of a prompt."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from gemma_engine.layers.hearing import AudioLayers
from gemma_engine.models.common.tower_files import Shapes, TowerFiles
from gemma_engine.types import AudioConfig, ModelConfig


class Hearing(AudioLayers, TowerFiles):
    marker: str  # what a chat template writes for a recording, and the token that stands for a soft one
    clip_text: str  # what stands in a prompt for a clip, around `SOFT_TOKENS`

    @abstractmethod
    def config_from_hf(self, settings: Mapping[str, Any], decoder: ModelConfig) -> AudioConfig:
        """From the `audio_config` of a config.json."""

    @abstractmethod
    def config_from_gguf(
        self, settings: Mapping[str, Any], shapes: Shapes, decoder: ModelConfig
    ) -> AudioConfig:
        """`settings` are the keys after "clip.audio."."""

    @abstractmethod
    def transcription_request(self, language: str | None) -> str:
        """What a user says before a clip, to have it written down. The language is named in English."""
