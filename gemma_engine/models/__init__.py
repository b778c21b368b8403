"""One file or package for each family of models. Each is found by itself, and nothing else names a family."""

import pkgutil
from importlib import import_module

from gemma_engine.layers import Architecture
from gemma_engine.models.common import Family, Preset
from gemma_engine.models.common.hearing import Hearing
from gemma_engine.models.common.vision import Vision
from gemma_engine.types import ModelConfig

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in pkgutil.iter_modules(__path__)
    if module.name != "common"
    for family in [import_module(f"{__name__}.{module.name}").FAMILY]
}
PRESETS: dict[str, Preset] = {
    name: each for family in FAMILIES.values() for name, each in family.presets.items()
}
VISIONS: dict[str, Vision] = {each.name: each for family in FAMILIES.values() for each in family.visions}
HEARINGS: dict[str, Hearing] = {each.name: each for family in FAMILIES.values() for each in family.hearings}


def architecture_of(config: ModelConfig) -> Architecture:
    family = FAMILIES[config.family]
    return Architecture(config, family.layer_weights, family.forward)
