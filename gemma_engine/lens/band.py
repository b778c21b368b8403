"""Which layers are worth watching and editing."""

from gemma_engine.lens.card import LensCard
from gemma_engine.models import FAMILIES
from gemma_engine.types import ModelConfig

TYPICAL_LAYERS = 12


def band(config: ModelConfig) -> tuple[int, int]:
    """The first and last layer where edits act best."""
    last = len(config.layers) - 1
    by_depth = round(0.38 * last), round(0.92 * last)
    return FAMILIES[config.family].lens_bands.get((len(config.layers), config.width), by_depth)


def layers_to_watch(lens: LensCard, jacobian: bool) -> tuple[int, ...]:
    """An even spread from the first to the last, moved a little so as to include the band's edges."""
    known = lens.jacobian_layers if jacobian else range(lens.num_layers)
    if len(known) <= TYPICAL_LAYERS:
        return tuple(known)
    chosen = {known[round(step * (len(known) - 1) / (TYPICAL_LAYERS - 1))] for step in range(TYPICAL_LAYERS)}
    edges = set(lens.band) & set(known)
    for edge in sorted(edges - chosen):
        movable = sorted(chosen - edges - {known[0], known[-1]})
        chosen ^= {edge, min(movable, key=lambda layer: abs(layer - edge))}
    return tuple(sorted(chosen))


def layers_to_edit(lens: LensCard, jacobian: bool) -> tuple[int, ...]:
    """The band, as far as this lens covers it; or else what it does cover, short of the last layer."""
    known = lens.jacobian_layers if jacobian else range(lens.num_layers)
    return tuple(layer for layer in known if lens.band[0] <= layer <= lens.band[1]) or tuple(known[:-1])
