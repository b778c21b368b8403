"""What a family must supply, and the conventions of each format that families share."""

from gemma_engine.models.common.config import UnsupportedError
from gemma_engine.models.common.family import Family, Preset, TensorNames
from gemma_engine.models.common.gguf_header import GgufHeader
from gemma_engine.models.common.hf_settings import HfSettings

__all__ = ["Family", "GgufHeader", "HfSettings", "Preset", "TensorNames", "UnsupportedError"]
