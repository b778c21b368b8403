"""What a family must supply, and the conventions of each format that families share."""

from gemma_engine.models.common.config import UnsupportedError
from gemma_engine.models.common.family import Family, Preset
from gemma_engine.models.common.gguf_header import GgufHeader
from gemma_engine.models.common.hf_settings import HfSettings
from gemma_engine.models.common.tensor_names import Format, TensorNames
from gemma_engine.models.common.vision import Layout

__all__ = [
    "Family",
    "Format",
    "GgufHeader",
    "HfSettings",
    "Layout",
    "Preset",
    "TensorNames",
    "UnsupportedError",
]
