"""Models with no files. `random:SIZE` has a preset's shapes and noise for weights."""

from collections import defaultdict
from functools import partial
from typing import NoReturn

from gemma_engine.errors import ModelError
from gemma_engine.layers.architecture import TABLES
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import StoredTower, no_tower
from gemma_engine.models import FAMILIES, PRESETS, architecture_of
from gemma_engine.models.common import Preset
from gemma_engine.types import ModelConfig, Sense

RANDOM_PREFIX = "random:"


def outline_of(config: ModelConfig, layer_type: str = "BF16") -> Checkpoint:
    """A model whose files are not here yet, with tables in bf16. It is good only for planning memory."""
    family = FAMILIES[config.family]
    tensors = defaultdict[str, dict[int, Tensor]](dict)
    for weight, layers in architecture_of(config).stacks.values():
        for role, shape in weight.parts.items():
            type = "BF16" if role in TABLES else layer_type
            tensors[role] |= dict.fromkeys(layers, Tensor(role, shape, type, _absent))
    return Checkpoint(family.title, config, family.defaults, family.stop_tokens, _absent, tensors)


def _absent() -> NoReturn:
    raise ModelError("The model has not been downloaded.")


def open_random(source: str) -> Checkpoint:
    if not (preset := PRESETS.get(source.removeprefix(RANDOM_PREFIX).lower())):
        choices = ", ".join(RANDOM_PREFIX + name for name in PRESETS)
        raise ModelError(f"There is no model {source!r}. Choose one of {choices}.")
    family = FAMILIES[preset.config.family]
    return Checkpoint(
        source,
        preset.config,
        family.defaults,
        family.stop_tokens,
        lambda: family.byte_tokenizer(preset.config),
        open_tower=partial(_open_tower, source, preset),
    )


def _open_tower(source: str, preset: Preset, sense: Sense) -> StoredTower:
    config = preset.audio_tower if sense == "audio" else preset.tower
    return StoredTower(source, config) if config else no_tower(sense)
