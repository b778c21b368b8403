"""Gemma 4's drafters: a few narrow Gemma 4 layers, which all read the keys and values of the larger model."""

from collections.abc import Mapping
from dataclasses import replace

from gemma_engine.models.common import GgufHeader, HfSettings, Preset, TensorNames
from gemma_engine.models.gemma4 import Gemma4
from gemma_engine.types import ModelConfig


class Gemma4Assistant(Gemma4):
    name = "gemma4-assistant"
    hf_model_types = ("gemma4_assistant", "gemma4_unified_assistant")
    tensor_names: Mapping[str, TensorNames] = {
        **Gemma4.tensor_names,
        "from_target": TensorNames("pre_projection.weight", "nextn.pre_projection.weight"),
        "to_target": TensorNames("post_projection.weight", "nextn.post_projection.weight"),
    }
    presets: Mapping[str, Preset] = {}

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        return _drafting(super().config_from_hf(settings), settings["backbone_hidden_size"])

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        return _drafting(super().config_from_gguf(header), header.settings["embedding_length_out"])


def _drafting(config: ModelConfig, target_width: int) -> ModelConfig:
    layers = tuple(replace(spec, kv="shared") for spec in config.layers)
    return replace(
        config, family=Gemma4Assistant.name, layers=layers, logit_cap=None, target_width=target_width
    )


FAMILY = Gemma4Assistant()
