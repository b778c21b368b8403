"""A vision tower whose headers have been read and checked, from any format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers import Stack
from gemma_engine.loading.formats.selection import select
from gemma_engine.loading.formats.tensors import FLOAT_TYPES, Tensor
from gemma_engine.models import VISIONS
from gemma_engine.models.common import Format, UnsupportedError
from gemma_engine.types import TowerConfig


class NoTowerError(ModelError):
    """Nothing is wrong with the model, but it cannot see. The message ends a sentence that says so."""


@dataclass(frozen=True, eq=False)
class StoredTower:
    source: str
    config: TowerConfig
    # By role and then layer, with their axes filled up. Empty for a random model.
    tensors: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict, repr=False)
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)
    is_quantised: bool = True
    gain_offset: float = 0.0  # to be added to the stored norm weights

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return VISIONS[self.config.kind].stacks(self.config)


def no_tower() -> StoredTower:
    raise NoTowerError("it has no vision tower")


def select_tower(
    source: Path, config: TowerConfig, stored: Mapping[str, Tensor], format: Format, files: Mapping[Path, str]
) -> StoredTower:
    if config.width % BLOCK_COLUMNS:
        raise UnsupportedError(f"a tower of width {config.width} (not a multiple of {BLOCK_COLUMNS})")
    vision = VISIONS[config.kind]
    head_dims = [config.head_dim] * max(1, config.num_layers)
    return StoredTower(
        source=str(source),
        config=config,
        tensors=select(
            source, vision.stacks(config), vision.tensor_names, stored, format, head_dims=head_dims
        ),
        files=files,
        is_quantised=any(tensor.type not in FLOAT_TYPES for tensor in stored.values()),
        gain_offset=0.0 if format == "gguf" else vision.gain_offset,
    )
