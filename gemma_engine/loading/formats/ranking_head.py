"""The two dense layers by which a cross-encoder scores a pair of texts, from its first token."""

from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Dense, pooled_width
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import Format
from gemma_engine.types import ModelConfig


def take_ranking_head(
    source: Path, config: ModelConfig, stored: dict[str, Tensor], format: Format
) -> tuple[Dense, Dense]:
    """Out of `stored`."""
    layers = []
    for names in FAMILIES[config.family].ranking_head:
        spellings = getattr(names, format).split("|")
        if not (name := next((each for each in spellings if f"{each}.weight" in stored), None)):
            raise ModelError(
                f"{source} lacks a layer of its classifier ({spellings[-1]}), so its scores would not be the "
                "model's. llama.cpp's converter drops that of a BERT: use the published safetensors."
            )
        layers.append(Dense(stored.pop(f"{name}.weight").as_matrix(), stored.pop(f"{name}.bias", None)))
    if (labels := pooled_width(config.width, layers)) != 1:
        raise ModelError(
            f"{source} is a classifier with {labels} labels. Only a reranker, with one, is served."
        )
    hidden, output = layers
    return hidden._replace(has_tanh=True), output
