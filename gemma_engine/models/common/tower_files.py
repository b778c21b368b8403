"""What a tower of either sense says of its files."""

from collections.abc import Callable, Mapping

import numpy as np

from gemma_engine.models.common.tensor_names import TensorNames

Shapes = Mapping[str, tuple[int, ...]]  # of stored tensors, by name


class TowerFiles:
    name: str  # GGUF's projector type
    hf_model_type: str
    tensor_names: Mapping[str, TensorNames]  # by role
    gain_offset = 0.0  # these two mean what they do in `Family`
    hf_conversions: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {}
