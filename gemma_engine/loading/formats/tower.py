"""A vision or audio tower whose headers have been read and checked, from any format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers import Stack
from gemma_engine.loading.formats.selection import converted, select
from gemma_engine.loading.formats.tensors import FLOAT_TYPES, Tensor
from gemma_engine.models import HEARINGS, VISIONS
from gemma_engine.models.common import Format, UnsupportedError
from gemma_engine.types import AudioConfig, Sense, TowerConfig

TOWER_NAMES: dict[Sense, str] = {"images": "vision tower", "audio": "audio tower"}


class NoTowerError(ModelError):
    """Nothing is wrong with the model, but it lacks a sense. The message ends a sentence that says so."""


@dataclass(frozen=True, eq=False)
class StoredTower:
    source: str
    config: TowerConfig | AudioConfig
    # By role and then layer, with their axes filled up. Empty for a random model.
    tensors: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict, repr=False)
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)
    is_quantised: bool = True
    gain_offset: float = 0.0  # to be added to the stored norm weights

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return _stacks(self.config)


def no_tower(sense: Sense) -> NoReturn:
    raise NoTowerError(f"it has no {TOWER_NAMES[sense]}")


def select_tower(
    source: Path,
    config: TowerConfig | AudioConfig,
    stored: Mapping[str, Tensor],
    format: Format,
    files: Mapping[Path, str],
) -> StoredTower:
    if config.width % BLOCK_COLUMNS:
        raise UnsupportedError(f"a tower of width {config.width} (not a multiple of {BLOCK_COLUMNS})")
    kind = (VISIONS | HEARINGS)[config.kind]
    head_dims = [0] * max(1, config.num_layers)  # no tower's matrices are joined head by head
    tensors = select(source, _stacks(config), kind.tensor_names, stored, format, head_dims=head_dims)
    return StoredTower(
        source=str(source),
        config=config,
        tensors=converted(tensors, kind.hf_conversions) if format == "hf" else tensors,
        files=files,
        is_quantised=any(tensor.type not in FLOAT_TYPES for tensor in stored.values()),
        gain_offset=0.0 if format == "gguf" else kind.gain_offset,
    )


def _stacks(config: TowerConfig | AudioConfig) -> dict[str, Stack]:
    if isinstance(config, AudioConfig):
        return HEARINGS[config.kind].stacks(config)
    return VISIONS[config.kind].stacks(config)
