"""Finding the matrix of a base model that each of an adapter's stored LoRAs is for."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.lora import Lora
from gemma_engine.loading.formats.selection import never_read
from gemma_engine.loading.formats.spelling import Spelling, spellings_of
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import Format
from gemma_engine.types import LayerSpec, ModelConfig


def select_loras(
    source: Path, base: Checkpoint, stored: Mapping[str, Lora], format: Format
) -> dict[tuple[str, int], Lora]:
    """By role and layer, from those that are stored by the name of the matrix that they update."""
    config = base.config
    names = FAMILIES[config.family].tensor_names
    selected = {}
    unused = set(stored) - never_read(config, format)
    for array, (weight, layers) in base.architecture.stacks.items():
        if array in base.architecture.outer_weights or not weight.is_matrix or weight.share_read < 1:
            continue
        for (role, shape), layer in product(weight.parts.items(), layers):
            for spelling in spellings_of(names[role], format, layer):
                if spelling.name in stored:
                    _check_head_order(source, config.layers[layer], role, format)
                    lora = _piece_of(stored[spelling.name], spelling, shape[0], config, layer)
                    lora.check_fit(shape, base.source)
                    selected[role, layer] = lora
                    unused.discard(spelling.name)
    if unused:
        raise ModelError(
            f"{source} updates {min(unused)}, which is not among the matrices of {base.source} that take an "
            "adapter. Check that it was trained on this model, or merge the two."
        )
    return selected


def _piece_of(lora: Lora, spelling: Spelling, rows: int, config: ModelConfig, layer: int) -> Lora:
    if spelling.is_by_head:
        return replace(lora, up=spelling.of_each_head(lora.up, rows, config.layers[layer].head_dim))
    if spelling.piece is not None and lora.up.shape[0] == len(config.layers) * rows:
        return replace(lora, up=lora.up.piece(spelling.piece, rows))
    return lora


def _check_head_order(source: Path, spec: LayerSpec, role: str, format: Format) -> None:
    heads = spec.recurrence
    is_grouped = heads and heads.value_heads > heads.key_heads and role.startswith("delta")
    if heads and is_grouped and heads.is_tiled != (format == "gguf"):
        raise ModelError(
            f"{source} and its base order their heads differently. Use both as GGUF, or neither."
        )
