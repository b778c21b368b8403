"""`random:SIZE`: the true shapes of a preset with noise for weights, to test speed and capacity."""

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.models import FAMILIES, PRESETS

RANDOM_PREFIX = "random:"


def open_random(source: str) -> Checkpoint:
    if not (preset := PRESETS.get(source.removeprefix(RANDOM_PREFIX).lower())):
        choices = ", ".join(RANDOM_PREFIX + name for name in PRESETS)
        raise ModelError(f"There is no model {source!r}. Choose one of {choices}.")
    family = FAMILIES[preset.config.family]
    return Checkpoint(
        source,
        preset.config,
        family.sampling,
        family.stop_tokens,
        lambda: family.byte_tokenizer(preset.config),
    )
